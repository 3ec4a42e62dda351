from ddpkit.control.output import Output


def folded(*printed, everything=True):
    output = Output(len(printed))
    for rank, data in enumerate(printed):
        output.feed(rank, "stdout", data)
    output.fold(range(len(printed)), everything)
    return [line.text for line in output.take()[0]]


def test_a_line_of_one_rank_does_not_unfold_the_rest():
    assert folded(b"a\nb\n", b"extra\na\nb\n") == ["[1] extra", "[0,1] a", "[0,1] b"]


def test_different_lines_come_in_rank_order_and_take_turns():
    assert folded(b"a0\nb0\n", b"a1\nb1\n") == ["[0] a0", "[1] a1", "[0] b0", "[1] b1"]


def test_a_line_that_all_have_printed_does_not_wait():
    assert folded(b"a\n", b"a\npartial", everything=False) == ["[0,1] a"]


def test_a_progress_bar_leaves_its_last_state():
    assert folded(b"1%\r50%\r100%\r\n") == ["[0] 100%"]
