"""What a printed stack says: the user's line, the collective, and who issued it."""

import re

from ddpkit.trace.evidence import Stack
from ddpkit.trace.records import Site

_LIBRARY = re.compile(
    r"""(?:site|dist)-packages/ | /lib/python\d | ^<frozen | ^\?\? | \.(?:cpp|cc|c|h|so)$
    | /ddpkit/rank/
    | (?:^|/)torch/(?:distributed/|nn/|autograd/|multiprocessing/|utils/|_\w+)""",
    re.VERBOSE,
)
_OPS = re.compile(
    r"""all_gather(?:_into_tensor|_single|_object)? | all_reduce | all_to_all(?:_single)?
    | (?:monitored_)?barrier | (?:broadcast|scatter)(?:_object_list)? | gather(?:_object)?
    | reduce(?:_scatter(?:_tensor|_single)?)? | recv | send""",
    re.VERBOSE,
)
_ISSUERS = {
    ("nn/modules/_functions.py", "backward"): "SyncBatchNorm backward",
    ("nn/modules/_functions.py", "forward"): "SyncBatchNorm forward",
    ("nn/parallel/distributed.py", "_sync_buffers"): "buffer broadcast",
    ("nn/parallel/distributed.py", "__init__"): "DDP constructor",
}
_KNOWN = re.compile("|".join([_OPS.pattern, *(name for _, name in _ISSUERS)]), re.VERBOSE)


def frame_at(file: str, line: int, function: str) -> Site:
    return Site(file, line, function, library=bool(_LIBRARY.search(_slashed(file))))


def known_function(text: str, start: int) -> str:
    """The name at `start`, if it tells of a collective. It may run into the text after it."""
    found = _KNOWN.match(text, start)
    return found[0] if found else ""


def op_of(stack: Stack) -> str | None:
    """The torch.distributed function that the stack is in."""
    for site in stack:
        if site.file.endswith("distributed_c10d.py") and _OPS.fullmatch(site.function):
            return site.function
    return None


def issuer_of(stack: Stack) -> str | None:
    """The part of torch that made the call, when the user did not."""
    for site in stack:
        if not site.library:
            break
        for (file, function), issuer in _ISSUERS.items():
            if site.function == function and _slashed(site.file).endswith(file):
                return issuer
    return None


def in_backward(stack: Stack) -> bool:
    return bool(stack) and "torch/autograd/" in _slashed(stack[0].file)


def _slashed(file: str) -> str:
    return file.replace("\\", "/")
