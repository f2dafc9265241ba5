"""Runs a user's command so that it changes none of the user's files. Imports no torch."""

import os

from autoprec.core.errors import AutoprecError

if os.name != "posix":
    raise AutoprecError("trials need a sandbox, which Windows lacks; use WSL")
