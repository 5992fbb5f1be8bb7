"""Run fit.py, or the script that is named, as two processes on this Linux machine.

JAX's CPU collectives listen on the address of the machine's host name, with no authentication.
So both processes run in namespaces of their own, where the only interface is loopback.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

SET_FLAGS, UP = 0x8914, 0x1

if sys.argv[1:2] != ["--isolated"]:
    unshare = ["unshare", "--map-root-user", "--net", "--uts"]
    sys.exit(subprocess.call([*unshare, sys.executable, __file__, "--isolated", *sys.argv[1:]]))

socket.sethostname("localhost")
with socket.socket() as handle:
    fcntl.ioctl(handle, SET_FLAGS, struct.pack("16sh22x", b"lo", UP))

script = sys.argv[2:] or [Path(__file__).with_name("fit.py")]
command = [sys.executable, *script, "--coordinator", "127.0.0.1:12345", "--processes", "2"]
processes = [subprocess.Popen([*command, "--process", str(i)]) for i in range(2)]
for _ in processes:
    if os.wait()[1]:  # The other would wait for this one until it timed out.
        for process in processes:
            process.kill()
        sys.exit(1)
