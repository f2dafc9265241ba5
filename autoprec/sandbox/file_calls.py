"""The functions that take a path, and what each does to it."""

from typing import NamedTuple

from autoprec.sandbox.mirror import Use
from autoprec.torch_compat import targets


class PathArgument(NamedTuple):
    position: int
    name: str
    use: Use
    follow: bool = True


# Each of these also takes `dir_fd` or `follow_symlinks`, where the system has them.
OS = {
    f"os:{name}": argument
    for names, argument in {
        "stat access statvfs getxattr listxattr": PathArgument(0, "path", "read"),
        "lstat readlink": PathArgument(0, "path", "read", follow=False),
        "mkdir mkfifo mknod": PathArgument(0, "path", "name", follow=False),
        "symlink": PathArgument(1, "dst", "name", follow=False),
        "truncate utime chmod chown chflags": PathArgument(0, "path", "update"),
        "setxattr removexattr": PathArgument(0, "path", "update"),
        "lchmod lchown": PathArgument(0, "path", "update", follow=False),
    }.items()
    for name in names.split()
}

# These open the file in native code, past Python's `open`.
NATIVE = {
    **{name: PathArgument(*path, "rewrite") for name, path in targets.FILE_WRITERS.items()},
    **{name: PathArgument(*path, "read") for name, path in targets.FILE_READERS.items()},
    "safetensors:serialize_file": PathArgument(1, "filename", "rewrite"),
    "safetensors:safe_open": PathArgument(0, "filename", "read"),
    "tokenizers:Tokenizer.save": PathArgument(1, "path", "rewrite"),
    "tokenizers:Tokenizer.from_file": PathArgument(0, "path", "read"),
    "cv2:imwrite": PathArgument(0, "filename", "rewrite"),
    "cv2:imread": PathArgument(0, "filename", "read"),
}

HDF5 = "h5py._hl.files:File.__init__"
ARROW = "pyarrow:memory_map"
SQLITE = "sqlite3.dbapi2:connect"
