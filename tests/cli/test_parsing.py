"""Wrong usage gets one message, which says what to type instead."""

import pytest


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("mrege", "lorafold has no command 'mrege'; did you mean merge?"),
        ("compat kohya", "it has kohya-resize, lit-llama"),
        ("--json inspect a", "a command's options go after its name"),
        ("verify a", "BASE is missing; the usage is `lorafold verify MERGED BASE"),
        ("resize a b --rank 3", "'b' is one argument too many; an output goes after -o"),
        ("inspect a b", "the usage is `lorafold inspect PATH [OPTIONS]`"),
        ("resize a --rnk 3", "resize has no option --rnk; did you mean --rank?"),
        ("merge a b --rank 3", "which belongs to combine, convert, extract and resize"),
        ("merge a b --zzz", "`lorafold merge --help` lists its options"),
        ("merge a b -0.5", "as in ADAPTER:-0.5"),
        ("resize a --rank x", "--rank takes a whole number"),
        ("resize a --max-error 5%", "--max-error takes a number, such as 0.1 for 10%"),
        ("resize a --rank", "--rank needs a value, as in --rank N"),
        ("resize a --force=1", "--force takes no value"),
        ("convert a -o b", "name the format to write with --to"),
        ("compat kohya-resize --model a", "the command also needs --save_to; see"),
        ("compat kohya-resize --model a --save_to b --new_rnk 3", "did you mean --new_rank?"),
        ("compat mmpretrain a b c.pth d", "does not take d; see `lorafold compat mmpretrain"),
    ],
)
def test_a_slip_is_one_line_with_a_next_step(line, message, cli):
    done = cli(*line.split())
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)
    assert done.err.startswith("error: ") and message in done.err


@pytest.mark.parametrize(
    "line",
    [
        "merge a",
        "resize a",
        "extract a b",
        "combine a",
        "convert a --to=peft",
        "shrink a",
        "metadata a --strip",
    ],
)
def test_a_missing_output_is_one_message(line, cli):
    done = cli(*line.split())
    message = "say where to write the result with -o OUT, or pass --dry-run to write nothing"
    assert (done.status, done.err) == (2, f"error: {message}\n")
