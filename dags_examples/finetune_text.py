"""Fine-tune a small pretrained Hugging Face encoder with FSDP and its own DataModule.

Put the model's folder in S3 once, so that no worker needs the hub. The cluster needs `transformers`.

    hf download sentence-transformers/all-MiniLM-L6-v2 --local-dir minilm
    aws s3 sync minilm s3://raw/models/minilm/
"""

from airflow.sdk import DAG

from airflow_provider_rayxla import RayPreprocessOperator, RayXLATrainOperator

with DAG("finetune_text", params={"device": "xla-cpu"}, default_args={"working_dir": "sentiment", "deferrable": True}):
    data = RayPreprocessOperator(
        task_id="preprocess", source={"train": "s3://raw/reviews/train.jsonl", "val": "s3://raw/reviews/val.jsonl"}
    ).output

    RayXLATrainOperator(
        task_id="train",
        model="sentiment:Sentiment",
        object_args={"pretrained": "s3://raw/models/minilm/"},
        dataset=data,
        datamodule="sentiment:Reviews",
        datamodule_kwargs={"batch_size": 8, "length": 16},
        device="{{ params.device }}",
        strategy="fsdp",
        runtime_env={"env_vars": {"HF_HUB_OFFLINE": "1"}},
        trainer_kwargs={"max_epochs": 1, "num_sanity_val_steps": 0},
    )
