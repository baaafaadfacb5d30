import lightning

from airflow_provider_rayxla.upstream.lightning import trainers


def test_synced_batch_norm_can_be_seen():
    synced = lightning.Trainer(accelerator="cpu", strategy="ddp", sync_batchnorm=True, logger=False)

    assert [trainers.take_batch_norm_sync(synced.strategy) for _ in range(2)] == [True, False]
