"""Fine-tune SmolLM2 on a text file with LoRA and Hugging Face's Trainer. Only the workers ever hold its weights.

python examples/finetune_lora.py book.txt --fsdp 2 --steps 50
"""

import argparse
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import onemesh as om

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("text", type=Path, help="a UTF-8 text file")
parser.add_argument(
    "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder"
)
parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
parser.add_argument("--fsdp", type=int, default=2, help="workers that share the weights and each batch")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--batch", type=int, default=4, help="rows for all workers together")
parser.add_argument("--length", type=int, default=128, help="tokens in each row of a batch")
parser.add_argument("--output", default="lora", help="a folder for the adapter and the checkpoints")
parser.add_argument("--resume", action="store_true", help="go on from the last checkpoint in that folder")
args = parser.parse_args()
try:
    text = args.text.read_text(encoding="utf-8-sig")
except (OSError, UnicodeDecodeError) as error:
    parser.exit(2, f"{args.text}: {error}\n")

tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text, verbose=False)["input_ids"])
if len(tokens) < 2:
    parser.exit(2, f"{args.text}: there is too little text to learn from\n")
length = min(args.length, len(tokens))
rows = [{"input_ids": ids, "labels": ids} for ids in tokens.unfold(0, length, length)]

om.manual_seed(0)
with torch.device("meta"):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.model), dtype=torch.float32)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=8, target_modules=["q_proj", "v_proj"]))
om.parallelize(model, om.init_device_mesh(args.device, (args.fsdp,), mesh_dim_names=["fsdp"]))
om.load(model, args.model)  # Each worker reads its piece. The adapter stays as initialised.

arguments = TrainingArguments(
    args.output,
    max_steps=args.steps,
    per_device_train_batch_size=args.batch,
    learning_rate=5e-4,
    logging_steps=1,
    use_cpu=args.device == "cpu",
    report_to="none",
)
trainer = Trainer(model, arguments, train_dataset=rows)
trainer.train(resume_from_checkpoint=args.resume)
trainer.save_model()
print(f"The adapter is in {args.output}.")
