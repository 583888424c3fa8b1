"""A game against a simulated user, who orders a drink and then changes their mind.

    python examples/simulated_user.py [MODEL] [STEPS]

The model must say what the order is now. The user asks again if it names any other drink, or none.
"""

import random
import sys
from contextlib import closing

import peft

from fp8lora.grpo import GRPOConfig, GRPOTrainer

DRINKS = "tea", "coffee", "juice", "milk", "water", "cocoa", "lemonade", "cider", "soda", "beer"
HELD_OUT_DRINKS = "wine", "cola", "espresso", "smoothie", "latte", "punch"


class Customer:
    def reset(self, seed, drinks, **row):
        """Every rollout of a group gets the same seed, and so the same customer."""
        self.drinks, self.questions, self.is_served = drinks, 0, False
        first, self.order = random.Random(seed).sample(drinks, 2)
        return f"One {first}, please."

    def on_reply(self, text):
        """The user's next message, or None to end the conversation."""
        named = [drink for drink in self.drinks if drink in text.lower()]
        self.is_served = self.questions > 0 and named == [self.order]
        if self.is_served or self.questions == 2:
            return None
        self.questions += 1
        if self.questions == 1:
            return f"Wait, make that {self.order}. What is my order?"
        return "No. What is my order?"

    def get_reward(self):
        return 1 / self.questions if self.is_served else 0.0


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct", steps="15"):
    config = GRPOConfig(
        max_steps=int(steps),
        learning_rate=3e-4,
        temperature=0.7,  # At 1, so small a model mostly rambles.
        per_device_train_batch_size=32,
        max_prompt_length=64,
        max_completion_length=96,  # For all turns, the user's too.
        stop_strings=[".", "!", "?"],  # A turn is one sentence.
        eval_steps=5,
        num_generations_eval=1,
        gradient_checkpointing=False,
    )
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    rows, held_out = [{"drinks": DRINKS}], [{"drinks": HELD_OUT_DRINKS}] * 32
    options = {"peft_config": lora, "environment_factory": Customer}
    with closing(GRPOTrainer(model, None, config, rows, held_out, **options)) as trainer:
        history = trainer.train()
    before, after = history[0]["initial_eval_reward"], history[-1]["eval_reward"]
    print(f"Held-out reward went from {before:.2f} to {after:.2f}. See {trainer.output_dir}")


if __name__ == "__main__":
    main(*sys.argv[1:])
