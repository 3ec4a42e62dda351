"""The errors of GPUs, and NCCL's own."""

import re

from ddpkit.readers.logs.grammar import Grammar, Hit
from ddpkit.readers.logs.tags import tags_before
from ddpkit.trace.incidents import DeviceError, TransportError, TransportKind

MESSAGES = Grammar()

# An error that was raised, and not a warning or a comment that speaks of one.
_RAISED = re.compile(r"(?:Error:|exception:|what\(\):|\[TC\](?:\[[^\]]*\])*)\Z")
# Where torch's standard advice follows, in a log that has lost its line breaks.
_ADVICE = re.compile(
    r" (?:CUDA|HIP) kernel errors| Search for `| Compile with `| GPU \d+ has a|\\n"
)


@MESSAGES.message("CUDA error", r"CUDA error (?: during \w{1,20} query )? :")
@MESSAGES.message("HIP error:", r"HIP error:")
@MESSAGES.message("cuDNN error:", r"cuDNN error:")
@MESSAGES.message("out of memory", r"(?: CUDA | HIP | NPU | XPU ) out of memory")
def _device_exception(hit: Hit) -> DeviceError | None:
    if not _RAISED.search(hit.before(120)):
        return None
    text, tags = _ADVICE.split(hit.quote())[0], hit.tags()
    if allocation := re.match(r".*?Tried to allocate [\d.]+ \w+", text):
        text = allocation[0]
    out_of_memory = "outofmemory" in hit.match[0] + hit.after(len("outofmemory"))
    return DeviceError(rank=tags.speaker, text=text, out_of_memory=out_of_memory, at=tags.at)


@MESSAGES.message("by GPU node", r"(?: HW Exception | Memory access fault ) by GPU node-\d")
def _rocm_fault(hit: Hit) -> DeviceError:
    """ROCm's runtime prints this by itself, with handles that differ in every process."""
    text = re.sub(r" \(Agent handle: \w+\)| on address \w+", "", hit.quote())
    return DeviceError(rank=hit.tags().rank, text=text)


# What NCCL prints after `NCCL WARN`, and torch after `Last error:`. Any other warning is passed
# over, because healthy jobs print many.
_DETAILS: dict[TransportKind, str] = {
    "duplicate gpu": r"Duplicate GPU detected | Multiple Ranks are using the same GPU",
    "shared memory": r"Error while \w{1,12} shared memory segment | failed to extend /dev/shm",
    "no interface": r"Bootstrap : no socket interface found | NET/Socket : no interface found",
    "no connection": r"[Cc]onnect to \S{1,80}?<\d+> (?: failed | returned \D{1,40}exceeded )",
    "fabric": r"""Got completion (?: from peer | with error ) | async fatal event
        | Call to ibv_(?: reg_mr | modify_qp | create_qp | create_cq ) \w{0,10}? failed
        | NET/OFI Request \w{0,20}? completed with error""",
    "peer lost": r"""Connection closed by remote peer
        | Call to (?: recv from | send to ) \S{1,80}? failed""",
}
_DETAIL_REACH = 200
_NEXT_LINE = r"NCCL (?: INFO | WARN ) | rank\d+\]:"
# As in `node3:4711:4790 [0] misc/socket.cc:50 NCCL WARN`.
_WARNING_HOST = r"([\w.-]+):\d+:\d+ \[\d+\] \S+ (?:\(\w+\) )?$"
_PEER = r"(?:peer|from|to) ([\w.:%-]+)<\d+>"


def _detail(hit: Hit) -> TransportKind | None:
    start = hit.match.start("text")
    text = re.split(_NEXT_LINE, hit.chunk.text[start : start + _DETAIL_REACH], flags=re.X)[0]
    found = ((re.search(pattern, text, re.X), kind) for kind, pattern in _DETAILS.items())
    return min(((match.start(), kind) for match, kind in found if match), default=(0, None))[1]


def _transport_error(
    hit: Hit, kind: TransportKind, rank: int | None, host: str | None = None
) -> TransportError:
    text = hit.quote("text")
    peer = re.search(_PEER, text)
    return TransportError(
        rank=rank, kind=kind, text=text, host=host, peer=peer[1] if peer else None
    )


@MESSAGES.message("NCCL WARN", r"NCCL WARN (?P<text>.)")
def _warning(hit: Hit) -> TransportError | None:
    if not (kind := _detail(hit)):
        return None
    host = re.search(_WARNING_HOST, hit.chunk.line_before(hit.match.start()))
    return _transport_error(hit, kind, None, host[1] if host else None)


@MESSAGES.message("Last error:", r"Last error: (?: \[rank\d+\]: )? (?P<text>.)")
def _last_error(hit: Hit) -> TransportError | None:
    kind = _detail(hit)
    if kind is None and re.match(r"C(?:uda|UDA)|Failed to CUDA", hit.quote("text")):
        kind = "cuda"
    if kind is None:
        # NCCL may have had none to give, and then the next line is some other message.
        is_missing = re.match(
            r"\[|Exceptionraised|Traceback|frame#|[EW]\d{4}", hit["text"] + hit.after(20)
        )
        if is_missing or not re.search(r"nccl[A-Z]\w+:", hit.before(300)):
            return None
    return _transport_error(hit, kind or "other", hit.tags().rank)


@MESSAGES.message("Duplicate GPU", r"(?P<text>Duplicate GPU detected)")
@MESSAGES.message("shared memory segment", r"(?P<text>Error while \w{1,12} shared memory segment)")
def _detail_alone(hit: Hit) -> TransportError | None:
    """People often paste just this line."""
    kind = _detail(hit)
    return _transport_error(hit, kind, None) if kind else None


_RESULTS: dict[str, TransportKind] = {
    "remote process exited or there was a network error": "peer lost",
    "unhandled cuda error": "cuda",
    "unhandled system error": "other",
    "internal error": "other",
    "invalid usage": "other",
    "invalid argument": "other",
}
_RESULT = rf"(?P<result> {' | '.join(_RESULTS)} )"
_ASYNC_EXCEPTION = re.compile(r"CollectiveWork.{0,400}raisedthefollowingasyncexception:\Z")


@MESSAGES.message("NCCL error", rf"NCCL error (?: in: .{{1,300}}?:\d+, | : ) {_RESULT}")
@MESSAGES.message("nccl hit async error", rf"nccl hit async error (?: on rank \d+ )? : {_RESULT}")
def _result(hit: Hit) -> TransportError:
    text = next(result for result in _RESULTS if result.replace(" ", "") == hit["result"])
    lead_in = _ASYNC_EXCEPTION.search(hit.before(500))
    tags = tags_before(hit.chunk.text, hit.match.start() - len(lead_in[0] if lead_in else ""))
    return TransportError(rank=tags.speaker, kind=_RESULTS[text], text=text)
