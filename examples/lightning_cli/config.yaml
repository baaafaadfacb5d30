seed_everything: 7
trainer:
  accelerator: gpu
  devices: 8
  strategy: ddp
  max_epochs: 3
  callbacks:
    - class_path: ModelCheckpoint
      init_args: {monitor: val_loss, mode: min}
model:
  activation: {class_path: torch.nn.LeakyReLU, init_args: {negative_slope: 0.1}}
data:
  folder: data
  features: [a, b, c, d]
  label: "y"
  batch_size: 16
optimizer:
  class_path: torch.optim.AdamW
  init_args: {lr: 0.02}
lr_scheduler:
  class_path: torch.optim.lr_scheduler.ExponentialLR
  init_args: {gamma: 0.8}
