"""The code of a Jupyter notebook."""

from importlib.util import find_spec
from pathlib import Path

from pydantic import BaseModel, ValidationError

from autoprec.core.errors import AutoprecError
from autoprec.core.files import shown

SUFFIX = ".ipynb"


class _Cell(BaseModel):
    cell_type: str
    source: str | list[str]


class _Notebook(BaseModel):
    cells: list[_Cell]


def code_cells(path: Path) -> list[str]:
    try:
        cells = _Notebook.model_validate_json(path.read_text("utf-8-sig")).cells
    except OSError as error:
        raise AutoprecError(
            f"the notebook {shown(path)} cannot be read: {error.strerror}"
        ) from None
    except (UnicodeDecodeError, ValidationError) as error:
        cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else "not UTF-8"
        raise AutoprecError(f"{shown(path)} is not a Jupyter notebook's cells: {cause}") from None
    if not find_spec("IPython"):
        raise AutoprecError("a notebook needs IPython: pip install ipython")
    return ["".join(cell.source) for cell in cells if cell.cell_type == "code"]
