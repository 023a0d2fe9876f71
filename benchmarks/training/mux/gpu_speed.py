"""MUX-USCT and its rivals on a GPU, in PyTorch with CUDA graphs and in single precision. This is not TensorRT.

python -m benchmarks.training.mux.gpu_speed
"""

import torch

from benchmarks.training.mux import rivals
from usct_edge.runtime.core.timing import Timing, seconds_each
from usct_edge.runtime.models.mux.geometry import Geometry
from usct_edge.runtime.models.mux.synthetic import synthetic_frame
from usct_edge.training.mux.models.edge import EdgeMux
from usct_edge.training.mux.models.paper import PaperMux

NETWORKS = {
    "edge, with readings": EdgeMux,
    "paper": PaperMux,
    "InversionNet": rivals.InversionNet,
    "ViT-Inversion": rivals.VitInversion,
}


@torch.no_grad()
def p50_ms(network, frame):
    """With the frame already on the GPU, then with the copies from and to pinned memory."""
    static, graph = frame.cuda(), torch.cuda.CUDAGraph()
    for _ in range(3):
        network(static)
    with torch.cuda.graph(graph):
        sos = network(static)["sos"]
    result = torch.empty(sos.shape).pin_memory()

    def call(source):
        static.copy_(source, non_blocking=True)
        graph.replay()
        result.copy_(sos, non_blocking=True)
        torch.cuda.synchronize()

    pools = [frame.cuda() for _ in range(8)], [frame.pin_memory() for _ in range(8)]
    return [Timing.of(seconds_each(call, pool, 200)).p50_ms for pool in pools]


def main():
    torch.backends.cudnn.allow_tf32 = False
    geometry = Geometry()
    frame = torch.from_numpy(synthetic_frame(geometry))[None]
    frame += 1e-5 * torch.randn_like(frame)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| p50 (ms) | frame on the GPU | frame in pinned memory |\n| --- | --- | --- |")
    for name, kind in NETWORKS.items():
        print(f"| {name} |", *(f"{ms:.2f} |" for ms in p50_ms(kind(geometry).cuda().eval(), frame)), flush=True)


if __name__ == "__main__":
    main()
