seed: 7
data:
  _target_: waves.Waves
  rows: 64
  batch_size: 8
model:
  _target_: waves.WaveModel
  sizes: [2, 16]
  optimizer:
    _target_: torch.optim.Adam
    _partial_: true
    lr: 0.02
    betas: [0.9, 0.99]
trainer:
  _target_: lightning.Trainer
  accelerator: gpu
  devices: 4
  max_epochs: 3
  default_root_dir: ${hydra:runtime.output_dir}
  callbacks:
    - _target_: lightning.pytorch.callbacks.ModelCheckpoint
      monitor: val_loss
