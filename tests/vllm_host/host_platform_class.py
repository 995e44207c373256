import torch
from vllm.platforms.cpu import CpuPlatform


class Host(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        """That wheel has no CPU extension, and a worker calls only this of it."""
        torch.ops._C.init_cpu_memory_env = lambda nodes: None

    @classmethod
    def update_block_size_for_backend(cls, config):
        """Every worker comes here. The top-k kernel fails in Triton's interpreter."""
        super().update_block_size_for_backend(config)
        from vllm.v1.sample.ops import topk_topp_sampler

        topk_topp_sampler.HAS_TRITON = False
        tensor = torch.tensor  # The grammar mask asks for pinned memory, which needs a driver.
        torch.tensor = lambda *data, pin_memory=False, **options: tensor(*data, **options)
