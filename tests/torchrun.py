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
    arguments = sys.argv[1:]
    meeting = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    if arguments[0] == "--accelerate":  # `accelerate launch`, which calls torchrun's own code
        from accelerate.commands.launch import launch_command, launch_command_parser

        launch_command(launch_command_parser().parse_args(arguments[1:]))
    elif arguments[0] == "--legacy":  # it gives each rank --local-rank=N
        launch.main([*meeting, *arguments[1:]])
    else:
        run.main([*meeting, *arguments])
