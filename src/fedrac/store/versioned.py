"""Small JSON files that carry their format's version, and are checked as they are read."""

import json
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from fedrac.core.documents import read_json
from fedrac.core.files import damaged, write_whole

Document = TypeVar("Document", bound=BaseModel)


def write_document(path: Path, document: BaseModel, version: int) -> None:
    write_whole(path, json.dumps({"format_version": version} | document.model_dump(), indent=1))


def read_document(path: Path, kind: type[Document], newest: int) -> Document:
    try:
        return kind.model_validate(read_json(path, newest))
    except ValidationError as error:
        raise damaged(path, first_problem(error)) from error


def first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    return f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}".removeprefix(": ")
