"""A verdict quotes no text from a variable, and still says how the ranks differ."""

import json

SECRET = "hf_MADEUP"
SETUP = f"""
    secret = "{SECRET}" + str(rank)
    far = "eval" if rank else "test"
"""


def test_text_is_described_unless_the_code_shown_holds_it(two, tmp_path, capsys):
    two.report(SETUP)

    def told(source):
        finding = two.finding(source + "\ndist.barrier()")
        two.world.save(saved := tmp_path / "hang.json")
        outputs = [two.told(), json.dumps(finding.to_dict()), saved.read_text()]
        assert [each for each in outputs if SECRET + "0" in each or SECRET + "1" in each] == []
        return two.told()

    assert "token is None on rank 1, and a str of 10 characters on rank 0" in told(
        "token = None if rank else secret\nif token: sync()"
    )
    differ = "a str of 10 characters on rank 1, and a different str of 10 characters on rank 0"
    assert f"secret is {differ}" in told("if secret.endswith('0'): sync()")
    two.world.rewind()
    assert "paused just before" in (outcome := capsys.readouterr().out)
    assert "did not repeat" not in outcome
    assert two.world.eval("secret", rank=1) == SECRET + "1"

    assert "far is 'eval' on rank 1, and a str of 4 characters on rank 0" in told(
        "if far != 'eval': sync()"
    )
    by_key = told("for name in {secret: 1}:\n    if rank: sync()")
    assert "at pass 1 of the loop at line 1" in by_key
    by_phase = told("for phase in ['val']:\n    x\n    x\n    if rank: sync()")
    assert "at phase = 'val'" in by_phase
    assert "for phase in ['val']: <- phase = 'val'" in by_phase
    assert "raised ValueError: could not convert string to float: …" in told(
        "with contextlib.suppress(ValueError):\n    float(secret if rank else 0)\n    sync()"
    )
