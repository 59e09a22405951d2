"""Prune a language model with calibration, save it, open it again, and compare it with others.

    python examples/prune_language_model.py [distilbert/distilgpt2] [--text FILE] [--steps 100]

Without `--text`, it calibrates and tests on the reference manual that comes with Python. With
`--steps`, every form is fine-tuned for as long, so that the perplexities can be compared.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import comparison
import torch
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer

CALIBRATION_ROWS, TEST_ROWS, NEW_TOKENS = 32, 16, 24


def windows(text, tokenizer, length):
    """The text in rows of `length` tokens: nine tenths to learn from, and the end to test on."""
    tokens = torch.tensor(tokenizer(text)["input_ids"], dtype=torch.int64)
    count = len(tokens) // length
    if count < 10:
        raise SystemExit(f"The text has {len(tokens)} tokens, but {10 * length} are needed.")
    rows = tokens[: count * length].view(count, 1, length)
    return rows[: -(count // 10)], rows[-(count // 10) :][:TEST_ROWS]


def fine_tune(model, rows, steps):
    """A sparse model trains like any other, and keeps its patterns."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    torch.manual_seed(0)
    model.train()
    for _ in (bar := trange(steps, desc="Fine-tuning", disable=not steps)):
        row = rows[torch.randint(len(rows), ())]
        loss = model(row, labels=row).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        bar.set_postfix(loss=f"{loss.item():.2f}")


@torch.no_grad()
def perplexity(model, rows):
    return torch.stack([model(row, labels=row).loss for row in rows]).mean().exp().item()


def generate(model, prompt, tokens=NEW_TOKENS):
    mask, lengths = torch.ones_like(prompt), {"min_new_tokens": tokens, "max_new_tokens": tokens}
    return model.generate(prompt, attention_mask=mask, do_sample=False, **lengths)[0]


def main(options):
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    # Some topics repeat others, and would put the same paragraphs into calibration and test.
    manual = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
    text = "\n\n".join(" ".join(paragraph.split()) for paragraph in manual)
    train, test = windows(text if options.text is None else options.text, tokenizer, options.length)
    torch.manual_seed(0)
    folders = comparison.save_forms(
        lambda: AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32),
        list(train[torch.randperm(len(train))[:CALIBRATION_ROWS]]),
        {"torchao": comparison.with_torchao, "torch.ao.quantization": comparison.with_torch_ao},
        options,
        lambda model: fine_tune(model, train, options.steps),
    )

    models, prompt = {}, test[0, :, :8]
    for label, folder in folders.items():
        tokenizer.save_pretrained(folder)
        models[label] = comparison.reopen(folder)
        print(f"{label}: {tokenizer.decode(generate(models[label], prompt))!r}")

    def seconds_per_token(model):
        many, one = (comparison.seconds(generate, model, prompt, n) for n in (NEW_TOKENS + 1, 1))
        return (many - one) / NEW_TOKENS  # Without the prompt's own pass.

    ms = comparison.median_ms(seconds_per_token, models, laps=5)
    comparison.print_row("", "perplexity", "file, MB", "memory, MB", "ms per token")
    for label, folder in folders.items():
        comparison.print_row(
            label,
            f"{perplexity(models[label], test):.1f}",
            f"{comparison.file_megabytes(folder):.2f}",
            f"{comparison.memory_megabytes(folder, generate, prompt):.0f}",
            f"{ms[label]:.1f}",
        )


def text_of(path):
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {path} as UTF-8: {error}") from error


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=text_of, help="a UTF-8 file to calibrate and test on")
    parser.add_argument("--length", type=comparison.positive, default=256, help="tokens in a row")
    parser.add_argument("--steps", type=int, default=0, help="of fine-tuning, for each form")
    comparison.run(main, parser, "distilbert/distilgpt2")
