"""The network interface on which ranks reach each other, and nobody else reaches them."""

import re
import socket
import struct
import sys

GET_FLAGS, LOOPBACK_FLAG = 0x8913, 0x8  # Linux's SIOCGIFFLAGS and IFF_LOOPBACK
REQUEST = struct.Struct("16sH22x")  # its struct ifreq: a name, and then the flags


def is_loopback(name: str) -> bool:
    if sys.platform != "linux":
        return re.fullmatch(r"lo\d*", name) is not None  # macOS and the BSDs name it by its driver
    import fcntl

    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        _, flags = REQUEST.unpack(fcntl.ioctl(handle, GET_FLAGS, REQUEST.pack(name.encode(), 0)))
    return bool(flags & LOOPBACK_FLAG)


def loopback_settings() -> dict[str, str]:
    """Environment variables that keep gloo and NCCL on the loopback interface, whatever its name.

    If none is found there are no variables, and those libraries choose as they usually do.
    """
    try:
        name = next(name for _, name in socket.if_nameindex() if is_loopback(name))
    except (StopIteration, OSError):  # some sandboxes do not list their interfaces
        return {}
    return {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": name}
