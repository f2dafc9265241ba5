import json
import platform
import subprocess
import sys

import pytest

# In a process of its own, since the allocator's settings stay changed.
PROGRAM = """
import json, resource
from autoprec.process.heap import reusing_freed_memory

def page_faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(10):
        b"x" * 2**26
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

def resident_mib():
    return int(open("/proc/self/status").read().split("VmRSS:")[1].split()[0]) / 1024

usual, before = page_faults(), resident_mib()
with reusing_freed_memory():
    page_faults()
    reusing = page_faults()
print(json.dumps([usual, reusing, resident_mib() - before]))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_memory_is_reused_and_given_back_at_the_end():
    usual, reusing, kept_mib = json.loads(subprocess.check_output([sys.executable, "-c", PROGRAM]))
    assert reusing < usual / 10
    assert kept_mib < 16
