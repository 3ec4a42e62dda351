"""A rank ends as Python ends."""

import gzip
import zipfile
from pathlib import Path

import pytest

from ddpkit.cli import main
from tests.helpers import eventually, is_gone

LEAVES_OPEN = """
    import atexit, ctypes, gzip, json, zipfile
    class Logger:
        def __init__(self): self.file = gzip.open("rows.gz", "wt")
        def __del__(self): self.file.write(json.dumps([1, 2]))
    archive = zipfile.ZipFile("out.zip", "w")
    member = archive.open("a", "w"); member.write(b"a")
    log = gzip.open("log.gz", "wt"); log.write("loss")
    logger = Logger()
    libc = ctypes.CDLL(None); libc.fopen.restype = ctypes.c_void_p
    libc.fputs(b"native", ctypes.c_void_p(libc.fopen(b"native.txt", b"w")))
    writer = torch._C.PyTorchFileWriter("freed.zip"); writer.write_record("a", "a", 1)
    atexit.register(print, "goodbye")
"""


def assert_finished(native_objects=True):
    assert gzip.decompress(Path("log.gz").read_bytes()) == b"loss"
    assert gzip.decompress(Path("rows.gz").read_bytes()) == b"[1, 2]"
    assert zipfile.Path("out.zip", "a").read_text() == "a"
    assert Path("native.txt").read_text() == "native"
    assert zipfile.is_zipfile("freed.zip") or not native_objects


@pytest.mark.parametrize(("end", "status"), [("", 0), ("sys.exit()", 0), ("1 / 0", 1)])
def test_a_script_finishes_its_files(script, capsys, end, status):
    assert main(["run", "--backend=gloo", script(f"{LEAVES_OPEN}    {end}")]) == status
    assert_finished()
    out, err = capsys.readouterr()
    assert out.count("[0] goodbye") == 1
    assert "Exception ignored" not in err


def test_a_launched_script_finishes_them_and_keeps_its_variables(script, launch):
    world = launch(script(LEAVES_OPEN), 1)
    assert_finished(native_objects=False)
    assert world.eval("archive.filename, log.closed") == ("out.zip", True)
    world.close()
    assert_finished()


def test_cells_finish_them_when_their_world_closes(spawn, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    world = spawn(1)
    world.run(LEAVES_OPEN)
    assert not world.eval("log.closed")
    world.close()
    assert_finished()


def test_what_a_daemon_thread_holds_is_left_open(script, launch):
    world = launch(script("""
        import threading, time
        def keep(file): time.sleep(1000)
        threading.Thread(target=keep, args=[held := open("held", "w")], daemon=True).start()
    """), 1)  # fmt: skip
    assert not world.eval("held.closed")


def test_an_exit_handler_that_never_returns_does_not_hide_the_error(script, capsys):
    name = script("import atexit, time; atexit.register(time.sleep, 1000); 1 / 0")
    assert main(["run", "--backend=gloo", name]) == 1
    assert "ZeroDivisionError" in capsys.readouterr().out


UPLOADS = """
    import subprocess
    upload = "until [ -e go ]; do sleep 0.05; done; echo progress; echo up > uploaded"
    open("pid", "w").write(str(subprocess.Popen(upload, shell=True).pid))
"""


def test_a_background_child_outlives_a_script_that_ends_well(script):
    try:
        assert main(["run", "--backend=gloo", script(UPLOADS)]) == 0
    finally:
        Path("go").touch()
    eventually(Path("uploaded").exists)


def test_it_is_ended_with_a_script_that_fails(script):
    assert main(["run", "--backend=gloo", script(f"{UPLOADS}    1 / 0")]) == 1
    eventually(lambda: is_gone(int(Path("pid").read_text())))
