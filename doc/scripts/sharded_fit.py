import torch.distributed as dist
from sklearn.datasets import load_diabetes

from skeverywhere import PointwiseConstrainedRegressor

if __name__ == "__main__":
    dist.init_process_group("gloo")
    X, y = load_diabetes(return_X_y=True)
    shard = slice(dist.get_rank(), None, dist.get_world_size())
    model = PointwiseConstrainedRegressor(100, distributed=True).fit(X[shard], y[shard])
    if dist.get_rank() == 0:
        print(model.certificate_)  # It covers all 442 rows.
    dist.destroy_process_group()
