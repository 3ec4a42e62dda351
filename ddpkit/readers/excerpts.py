"""The few lines of the user's source that go into a file of evidence."""

from collections.abc import Iterable, Mapping, Sequence

from ddpkit.trace import places

_CONTEXT = 5  # lines around each frame


def excerpts(
    lines_of: Mapping[str, Sequence[str]], stacks: Iterable[places.Stack]
) -> dict[str, str]:
    """The user's files, blank but for the lines around these frames."""
    wanted: dict[str, set[int]] = {}
    for site in (site for stack in stacks for site in stack if not site.library):
        near = range(site.line - 1 - _CONTEXT, site.line + _CONTEXT)
        wanted.setdefault(site.file, set()).update(near)
    return {
        file: "\n".join(
            line if index in near else "" for index, line in enumerate(lines[: max(near) + 1])
        )
        for file, near in wanted.items()
        if (lines := lines_of.get(file))
    }


def merge_sources(all_sources: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """Whole files again, as far as these excerpts hold their lines."""
    files: dict[str, dict[int, str]] = {}
    for file, text in {item for sources in all_sources for item in sources.items()}:
        numbered = enumerate(text.split("\n"))
        files.setdefault(file, {}).update((index, line) for index, line in numbered if line)
    return {
        file: "\n".join(lines.get(index, "") for index in range(max(lines, default=0) + 1))
        for file, lines in files.items()
    }
