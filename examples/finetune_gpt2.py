"""Fine-tune Hugging Face's distilgpt2, unchanged, on a text file, and sample from it.

python examples/finetune_gpt2.py book.txt --dp 2 --steps 50
"""

import argparse
from pathlib import Path

import torch
from rich.progress import Progress
from transformers import AutoModelForCausalLM, AutoTokenizer

import onemesh as om

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("text", type=Path, help="a UTF-8 text file")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
parser.add_argument("--dp", type=int, default=2, help="workers that share each batch")
parser.add_argument("--tp", type=int, default=1, help="workers that share each layer")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--batch", type=int, default=4)
parser.add_argument("--length", type=int, default=128, help="tokens in each row of a batch")
parser.add_argument("--prompt", help="by default, the start of the text")
parser.add_argument("--save", type=Path, help="a safetensors file for the tuned weights")
args = parser.parse_args()
try:
    text = args.text.read_text(encoding="utf-8-sig")
except (OSError, UnicodeDecodeError) as error:
    parser.exit(2, f"{args.text}: {error}\n")

tokenizer = AutoTokenizer.from_pretrained(args.model)
tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
if len(tokens) < 2:
    parser.exit(2, f"{args.text}: there is too little text to learn from\n")
rows = tokens.unfold(0, min(args.length, len(tokens)), 1)

mesh = om.init_device_mesh(args.device, (args.dp, args.tp), mesh_dim_names=["dp", "tp"])
model = om.parallelize(AutoModelForCausalLM.from_pretrained(args.model), mesh).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)

om.manual_seed(0)
with Progress() as progress:
    bar = progress.add_task("training", total=args.steps)
    for step in range(1, args.steps + 1):
        batch = rows[torch.randint(len(rows), (args.batch,))]
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        progress.update(bar, advance=1, description=f"step {step}, loss {loss:.3f}")

prompt = tokenizer(args.prompt, return_tensors="pt")["input_ids"] if args.prompt else rows[:1, :8]
sample = model.eval().generate(
    prompt,
    attention_mask=torch.ones_like(prompt),
    max_new_tokens=40,
    do_sample=True,
    pad_token_id=tokenizer.eos_token_id,
)
print(tokenizer.decode(sample[0].tolist()))
if args.save:
    om.export(model, args.save)
