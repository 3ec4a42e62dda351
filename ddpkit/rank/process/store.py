"""The store at which a world's ranks meet. As under torchrun, it outlives every one of them."""

import os
import time
from functools import partial

import torch.distributed as dist


def host_store(port: int, listener: int) -> None:
    """Serve until the fork server ends this process, or is gone itself."""
    server = os.getppid()
    _store = _serve(port, listener)  # while this frame lives
    while os.getppid() == server:
        time.sleep(1)


def _serve(port: int, listener: int) -> dist.TCPStore:
    """Serve torch's store on a socket that is bound to loopback, where it would bind to all."""
    serve = partial(
        dist.TCPStore,
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener,
    )
    try:
        return serve()
    except NotImplementedError:  # in torch 2.6, only the older server takes a socket
        return serve(use_libuv=False)
