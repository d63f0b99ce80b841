"""What we assume about MLX's ring backend. A failure here means that MLX has changed."""

from tests.distributed import ring

COUNT_LINKS = """
from mlx_assay.distributed.ranks import this_rank
ranks = this_rank()
print(len(ranks.links))
ranks.wait()
"""


def test_joining_opens_one_tcp_connection_to_each_side():
    assert [(rank.status, rank.stdout) for rank in ring.run([["-c", COUNT_LINKS]] * 2)] == [(0, "2\n")] * 2
