"""Trains the small flow preset in float32 and in bfloat16. The two seeds show how much chance alone moves a score."""

from scripts.reproduce._shared import data, fresh_folder, train

RUNS = [{"seed": seed, "precision": precision} for seed in (0, 1) for precision in ("float32", "bfloat16")]
# Without the cache, the encoder computes in bfloat16 too, as it does in the large presets.
RUNS.append({"seed": 0, "precision": "bfloat16", "task.cache_latents": False})

if __name__ == "__main__":
    text = data("tinyshakespeare") / "input.txt"
    with fresh_folder() as folder:
        for number, keys in enumerate(RUNS):
            sources = {"data": {"train": f"{text}[:98%]", "eval": f"{text}[98%:]"}}
            last, _ = train("flow_small", folder / str(number), keys | sources)
            print(f"{keys}: loss {last['eval/ema/loss']:.3f}, Gen-PPL {last['eval/ema/gen_ppl']:.0f}", flush=True)
