"""Generate text from a model whose layers are split over several workers, each of which reads only its piece.

python examples/generate_tp.py "Why is the sky blue?" --tp 2
"""

import argparse

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import onemesh as om

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
parser.add_argument(
    "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder"
)
parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
parser.add_argument("--tp", type=int, default=2, help="workers that share each layer")
parser.add_argument("--tokens", type=int, default=40)
args = parser.parse_args()

with torch.device("meta"):  # No weight is ever in this process.
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.model), dtype=torch.float32)
mesh = om.init_device_mesh(args.device, (args.tp,), mesh_dim_names=["tp"])
om.load(om.parallelize(model, mesh).eval(), args.model)
print(*str(om.parallel_plan(model)).splitlines()[:12], "...\n", sep="\n")

tokenizer = AutoTokenizer.from_pretrained(args.model)
text = args.prompt
if tokenizer.chat_template:
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": text}], tokenize=False, add_generation_prompt=True
    )
inputs = tokenizer(text, return_tensors="pt")
tokens = model.generate(
    **inputs, max_new_tokens=args.tokens, do_sample=False, pad_token_id=tokenizer.eos_token_id
)
print(tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :].tolist(), skip_special_tokens=True))
