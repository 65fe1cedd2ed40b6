"""Runs a command in a network namespace that has only loopback, where one can be made.

TensorFlow's servers listen on every interface, whatever address they are given.
"""

import ctypes
import fcntl
import os
import socket
import struct
import sys

_NEW_NETWORK, _SET_FLAGS, _UP = 0x40000000, 0x8914, 1

if __name__ == "__main__":
    if sys.platform == "linux" and ctypes.CDLL(None).unshare(_NEW_NETWORK) == 0:
        with socket.socket() as handle:
            fcntl.ioctl(handle, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    os.execv(sys.argv[1], sys.argv[1:])
