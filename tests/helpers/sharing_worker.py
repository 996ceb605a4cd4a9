"""A `worker_cls` for vLLM's own executor whose ranks share one GPU, as in gpu/integration/test_nccl.py."""

import os

from towers import replay_every_size
from vllm.v1.worker.gpu_worker import Worker


class SharingWorker(Worker):
    def init_device(self):
        replay_every_size()
        self.local_rank, os.environ["NCCL_HOSTID"] = 0, f"host{self.rank}"
        super().init_device()
