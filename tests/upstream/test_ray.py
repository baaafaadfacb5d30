import inspect


def test_ray_still_has_its_wait_for_tpu_chips():
    from ray._private.accelerators.tpu import wait_for_tpu_vfio_ready

    inspect.signature(wait_for_tpu_vfio_ready).bind()
