"""A Hydra project that knows nothing of this provider: python train.py model.optimizer.lr=0.01"""

import hydra
import lightning
from hydra.utils import instantiate


@hydra.main(version_base="1.3", config_path="conf", config_name="config")
def main(config):
    lightning.seed_everything(config.seed)
    data, model = instantiate(config.data), instantiate(config.model)
    trainer = instantiate(config.trainer)
    trainer.fit(model, datamodule=data)
    trainer.test(model, datamodule=data, ckpt_path="best", weights_only=False)


if __name__ == "__main__":
    main()
