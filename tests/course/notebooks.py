"""Reading the shipped notebooks. The cells that tests need have ids that say what they are."""

import re
from functools import cache

import nbformat

from tools.refresh_notebooks import NOTEBOOKS

PATHS = sorted(NOTEBOOKS.glob("*.ipynb"))


@cache
def cells(path):
    """Each cell's source, by its id."""
    return {cell.id: cell.source for cell in nbformat.read(path, as_version=4).cells}


def lesson_of(exercise):
    [path] = [path for path in PATHS if f"{exercise}-starter" in cells(path)]
    return cells(path)


def rank_code(source):
    return source.removeprefix("%%ranks\n")


def fenced(markdown, language):
    return re.findall(rf"```{language}\n(.*?)```", markdown, flags=re.DOTALL)
