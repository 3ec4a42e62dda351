"""torchrun, with its store on loopback. Left alone, the store listens on every interface."""

import os
import socket
import sys

COMMAND = [sys.executable, __file__]
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def loopback_store(host_name, port, world_size, is_master, timeout, **options):
    import torch
    from torch.distributed import TCPStore

    if is_master:
        options["master_listen_fd"] = socket.create_server((host_name, port)).detach()
        options["use_libuv"] = torch.__version__ >= "2.7"  # before, it took no socket
    return TCPStore(host_name, port, world_size, is_master, timeout, **options)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


if __name__ == "__main__":
    del sys.path[0]  # this folder's packages must not shadow installed ones
    from torch.distributed import launch, run
    from torch.distributed.elastic.rendezvous import static_tcp_rendezvous

    static_tcp_rendezvous.TCPStore = loopback_store
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    # With --legacy it is torch.distributed.launch, which gives each rank --local-rank=N.
    arguments = sys.argv[1:]
    main = launch.main if arguments[0] == "--legacy" and arguments.pop(0) else run.main
    main(["--master-addr=127.0.0.1", f"--master-port={free_port()}", *arguments])
