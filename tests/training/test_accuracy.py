"""The built-in reward pays for the right answer, and for nothing else."""

import math
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8lora.data import DataError
from fp8lora.grpo import GRPOConfig, GRPOTrainer, accuracy
from fp8lora.rewards.functions import RewardFunctions
from fp8lora.rewards.identity import are_unchanged, digest
from fp8lora.rewards.math_judge import MathJudge
from fp8lora.rollout import Completion


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        ("3 + 4 is 7.", "7", 1),
        ("7 is wrong, it is 17", 7, 0),
        ("That makes $1,250.00", "1250", 1),
        ("10-3", "3", 0),
        ("it is -3", "3", 0),
        ("it is \N{MINUS SIGN}3", "-3", 1),
        ("\\boxed{12}, after 3 tries", "First 6, then 6.\n#### 12", 1),
        ("\\boxed{\\frac{1}{2}}", "\\frac{1}{2}", 1),
        ("<think>Rome?</think> <answer> paris. </answer>", "Paris", 1),
        ("Cafe\N{COMBINING ACUTE ACCENT}", "café", 1),
        ("Paris or Rome", "Paris", 0),
        ([{"role": "assistant", "content": "0"}], 0, 1),
        ("0.00001", 1e-5, 1),
        ("anything", "", None),
        ("<answer>it is 7</answer>", "7", 1),
        ("**7** km/h, costing $5 or $7.", "7", 1),
        ("\\boxed{0.0000002}", 1e-7, 0),
        ("\\boxed{\\text{Paris}}", "Paris", 1),
        ("\\boxed{silent}", "listen", 0),
        ("\\boxed{2018}", "2024-01-05", 0),
        ("\\boxed{11 Apollo}", "Apollo 11", 0),
        ("#### **18**", "18", 1),
        ("\\boxed{10-3}", "3", 0),
        ("#### Paris", "paris", 1),
        ("#### 12\nThat took 3 steps.", "12", 1),
        ("#### Step 1: add\nThe answer is 7.", "7", 1),
        ("#### Step 7: add\nThe answer is 1.", "7", 0),
        ("\\boxed{2} or \\boxed{3}", "3", 0),
        ("$x = \\boxed{2}$ and $x = \\boxed{3}$", "3, 2", 1),
        ("\\boxed{0.5} or \\boxed{\\frac12}", "0.5", 1),
        ("\\boxed{2} was wrong, and it is \\boxed{3}", "3", 1),
        ("The answer is 42 (see step 3).", "3", 0),
        ("The answer is 42. Ask me if step 2 is unclear.", "2", 0),
        ("The answer is 42, because 6 * 7 = 42.", "42", 1),
        ("The answer is 6 times 7, which is 42.", "42", 1),
        ("\\boxed{\N{FULLWIDTH DIGIT SEVEN}}", "7\N{ZERO WIDTH SPACE}", 1),
        ("\\boxed{New\\ York}", "New York", 1),
        ("<think>it may be 42", "42", 0),
        ("Try \\boxed{18}. No: <answer>17</answer>", "18", 0),
        ("Try \\boxed{18}. No: <answer>17</answer>", "17", 1),
        ("**Final Answer:** 17\n\nCheck: 17 + 1 = 18", "18", 0),
        ("The answer is 17\nShe began with 18", "18", 0),
        ("Answer: 9 eggs at $2 make $18.", "18", 1),
        ("Answer:\n1. Add 9 and 9.\n2. That is 18.", "18", 1),
        ("A. Paris is not in Italy.\nNext,", "A", 0),
        ("A is wrong.\n\n**Answer: B**\n\nI checked it.", "B", 1),
        ("\\boxed{x = 3; x = 5}", "5", 0),
        ("\\boxed{O\N{RIGHT SINGLE QUOTATION MARK}Brien}", "O'Brien", 1),
        ("<think>it may be \\boxed{42}</think>It is 41.", "42", 0),
    ],
)
def test_plain_answers(completion, answer, reward):
    assert accuracy([completion], [answer]) == [reward]


@pytest.mark.parametrize(
    "completion",
    [
        *(r"\boxed{\frac{1}{2}}", r"\boxed{3\sqrt{2}}", r"\boxed{x^2}", r"\boxed{2\pi}"),
        *(r"\boxed{1, 2}", r"\boxed{x > 2}", r"\boxed{\frac{1}{2} cups}", r"\boxed{\frac{1}{2"),
        *(
            r"So it is $\frac{1}{2}$.",
            r"We get \(x + 2\)",
            "The answer is 1/2.",
            "<answer>x^2</answer>",
        ),
        *(r"The answer is 3\sqrt{2}", "#### 1 / 2", "about .2", "it is 1e2", r"2, no: \boxed{}"),
    ],
)
def test_a_2_inside_an_expression_is_not_2(completion):
    assert accuracy([completion], ["2"]) == [0]


@pytest.mark.parametrize(
    ("completion", "answer"),
    [
        (r"so \boxed{\frac{\sqrt{5}}{3}}", r"\frac{\sqrt{5}}{3}"),
        (r"\boxed{\dfrac{1}{2}}", r"\frac{1}{2}"),
        (r"\boxed{10{,}000}", "10000"),
        (r"\boxed{10\,000}", 10000),
        (r"\boxed{0.5}", r"$\frac{1}{2}$"),
        (r"\boxed{\frac{4}{2}}", "2"),
        (r"\boxed{x = 7}", "7"),
        (r"\boxed{\text{The answer is }7}", "7"),
        (r"\boxed{\frac{a}{b}}", "a/b"),
        (r"\boxed{7 \text{ apples}}", "7"),
        (r"\boxed{\$1,250}", "1250"),
        (r"\boxed{90^\circ}", "90"),
        (r"\boxed{1 + x^2}", r"Expand it: \boxed{x^2+1}."),
        (r"\boxed{(1,2)}", r"\left(1, 2\right)"),
        (r"The answer is $2\sqrt{2}$.", r"\sqrt{8}"),
        ("The answer is x^2 + 1.", "1+x^2"),
        ("The answer is 0.75", "3/4"),
        ("So 2^3 = 8", "8"),
        ("about 2.5e3", "2500"),
    ],
)
def test_equal_mathematics_is_right(completion, answer):
    assert accuracy([completion], [answer]) == [1]


# An answer, then what is paid for it, then what is not. [x] stands for a box.
KINDS = {
    "closeness is relative": [
        (r"1.6 \times 10^{-19}", r"[1.6e-19]; [16 \cdot 10^{-20}]; It is 1.6 x 10^-19 C; "
         "[1.6\N{MULTIPLICATION SIGN}10⁻¹⁹]",
         r"[0.0]; [0]; [3.2e-19]; [3.2 \times 10^{-19}]; [1.6 \times 10^{-18}]; [1.60001e-19]"),
        (r"\frac{1}{3}", r"[0.333333]; [0.3333333333]; [0.\overline{3}]; It is 1/3.",
         "[0.33]; [0.333334]; [0.3333331]"),
        (r"\frac{1}{12}", "[0.083333]", "[0.0833]"),
        (r"\frac{1}{3000000}", "[3.33333e-7]", "[0.0000003]; [0]"),
        (r"\frac{\pi}{10^{30}}", r"[10^{-30}\pi]; [3.14159e-30]", r"[0]; [\frac{2\pi}{10^{30}}]"),
        ("(10^{-9}, 1)", "[(0.000000001, 1)]", "[(0.0, 1)]; [(2e-9, 1)]"),
        ("x = 10^{-20}", "[1e-20]", "[x = 0.0]; [y = 10^{-20}]"),
        ("10^{20}", "[100000000000000000000]", "[10^{20} + 1]; [100000000000000000001.0]"),
        ("0", "[0.0]; [-0]", r"[10^{-30}]; [e^{-100}]; [0.\overline{3}]; It is 5 000; At 4:00"),
        ("0.6666666666666666", r"[\frac23]", "[0.67]"),
    ],
    "a letter is no unit": [
        (r"\pi r^2 h", r"[h \pi r^2]; [πr²h]", r"[\pi r^2]; [\pi R^2 h]; [\pi r^2 g]"),
        ("2", r"[2\text{ m}]; [2\,\mathrm{m/s^2}]; [2cm]; It is 2 m.; It is 2 m^2.; It is 2kg",
         r"[2m]; [2 m]; [2 s]; [2ab]; [2 bc]; [2 abc]; [2\mathrm{i}]; It is 2x.; So $2 t$; 2h"),
        ("1", "[x = 1]", "[xyz+1]; [abcd + 1]; [xyz - 1]; It is xyz + 1; [speed+1]; So n-1"),
        ("xyz+1", "[1 + zyx]", "[1]; [xy+1]"),
        ("2m", "[m + m]", "[2]; [2g]"),
        ("2mg", "[2gm]", "[2]"),
    ],
    "units and scales": [
        ("5", r"[5 cm]; [\$5]; That is 5 eggs.; [5 red apples]; [5\%]; It is 5 cm².; the 5th; "
         r"[\text{5 cm}]; It costs $5/day; (5 in all); 答案是5。; Answer:5; "
         r"[5 \text{ square units}]; [\text{Answer: 5}]; [5\,\mu\text{m}]; [\approx 5]; "
         r"It is 5 \text{ cm}",
         r"[5t]; [5 million]; [5\text{ million}]; [5 \text{ billion dollars}]; It is 5 thousand.; "
         r"It is $5$ million; It is 5k; It is $5M; [5!]; It is 5 squared; It is 5 and a half; "
         r"[5 \text{ tenths}]; [5 \text{ or more}]; It is 5 pi; 答案是5万; It is **5** million"),
        ("5000000", r"[5 million]; It is $5 million.; [5 \text{ million people}]", "[5 billion]"),
        ("2.5 million", "[2500000]", "[2.5]"),
        (r"15\mbox{ cm}^2", r"[15]; [15 \text{ square centimeters}]; It is 15 cm^2",
         r"[15 \text{ cm}]; [15 \text{ m}^2]; It is 15 km"),
        (r"60 \text{ mph}", r"[60 miles per hour]; [60 \text{ mi/h}]; It is 60 miles per hour.",
         r"[60 km/h]; [60 miles]; [60 miles per minute]; [60 \text{ hours per mile}]"),
        ("60 kilometers per hour", "[60]; [60 km/h]; [60 kph]; [60km per hour]", "[60 mph]"),
        (r"3 \text{ m/s}", "[3 meters per second]", "[3 meters per minute]; [3 feet per second]"),
        (r"5 \text{ hours}", "It is 5 hours per day.", "It is 5 days"),
        (r"60 \text{ miles}", "It is 60 miles.", "It is 60 miles an hour."),
        (r"\$36", "[36]; It is 36 dollars", "[36 cents]"),
        (r"90^\circ", "[90]; It is 90°.; [90 degrees]", r"[90 \text{ radians}]"),
        (r"50\%", "[50]; [0.5]; It is 50 percent; It is 50 per cent", r"[0.5\%]; [5]"),
    ],
    "signs and relations in prose": [
        ("5", "From -$3 to $5.; - 5 eggs; So 2 + 3 = <<2+3=5>>5 eggs",
         r"The balance is -$5.; It is negative 5; It is minus $5; From $10 to -$5; "
         r"It is -$5$; It is -€5; It is -**5**; It is ±5; It is not 5; So x > 5; So x >= 5; "
         r"It is 8 minus 5; the square root of 5; It is √5; [\text{less than }5]; It is (3, 5); "
         r"[4 or maybe 5]; [x = 4, x = 5]; [1 5]; [between 3 and 5]; It is 8 mod 5; "
         "It is \N{EN DASH}5; It is 5 degrees below zero; It takes 2 hours 5 minutes"),
        ("-5", r"The balance is -$5.; It is $-5; It is negative 5; [-\$5]", "It is 5; 8 minus 5"),
    ],
    "what stands around a number": [
        ("5", r"[5] cm; [5] half-dollars; - [5]; [5]. Millions agree; It is USD 5; [EUR 5]; "
         r"It adds up to 5; [5] pies; [5]^\circ; It needs at least [5]",
         r"[5] million; $[5]$ billion dollars; \([5]\) thousand; $[5] \text{ million}$; x = -[5]; "
         r"**[5]** million; [5] and a half; [5] squared; [5] or more; It is negative $[5]$; "
         r"[at least 5]; [\text{at most } 5]; [\text{At least 5}]; [over 5]; [up to 5]; "
         r"[5 at most]; <answer>at least 5</answer>; It is larger than 5; It is half of 5; "
         r"[5]M; [5]^2; [5] \times 10^3; [5]\pi; [5]/2; [5 grand]; It is 5 mil; It is 5-million; "
         "It is 4 or 5; It is between 3 and 5; x = - 5; It is \N{MINUS SIGN} 5; "
         "It is at least 5; It is at most $5; It is not USD 5; "
         r"-USD 5; It is -EUR 5.; It is minus USD 5; It is -Rs. 5; It is -$ 5; [-USD 5]; -SEK 5; "
         r"[-\text{USD } 5]; It is -US$5; #### under 5; It is 12-5; It takes 3-5 days"),
        ("5", r"\sqrt{25} = [5]; \frac{10}{2} = [5]; \textcolor{red}{[5]}; It comes to 5",
         r"\sqrt{[5]}; \sqrt [5]; \frac{[5]}{2}; \dfrac{1}{[5]}; 2^{[5]}; \log([5]); "
         r"It takes 3 to 5 days; It costs $3 to $5; The ratio is 3 to 5"),
        ("-5", r"-USD 5; x = -[5]", "It is USD 5; It is 10-5"),
        ("5000000", r"$[5]$ million; [5] \times 10^6", "[5] billion"),
    ],
    "the sum must be done": [
        ("42", r"6 * 7 = 42; [6 \times 7 = 42]; What is 6 * 7? 42; It is 42. Any more?; [84/2]; "
         r"[4.2 \times 10^1]",
         r"What is 6 * 7?; 6 * 7; 6 x 7 =; [6 \times 7]; [(50 - 8)]; [84 ÷ 2]; What is 84/2?; "
         r"84/2 = ?; What is $\sqrt{1764}$?; It is 40 + 2; Is it 42?"),
    ],
    "the exercise must be done": [
        (r"\frac{1}{2}", r"[\frac13 + \frac16 = \frac12]; [\frac{-1}{-2}]",
         r"[\frac13 + \frac16]; [\frac23 \times \frac34]; [1 - \frac12]; [\frac{1+2}{6}]; "
         r"[\int_0^1 x dx]; [\lim_{x \to 0} \frac{\sin x}{2x}]"),
        ("2x", "[x + x]", r"[\frac{d}{dx} x^2]"),
        ("d/2", r"[\frac{d}{2}]", "[d]"),
        ("0", "[f(-2) = 0]; [a + b = 0]; So 3 x 0 = 0; [x - x = 3 - 3 = 0]",
         "[x^2 - 5x + 6 = 0]; We must solve $x^2 - 4 = 0$; [2x = 0]; [(x-1)(x-2) = 0]"),
    ],
    "one of several is not the answer": [
        ("5", r"[2x = 10 \Rightarrow x = 5]; So 5 - 2 = 3 and 3 + 2 = 5.",
         r"[x = 3 \quad x = 5]; [x = 3 \\ y = 5]; [x=3 \lor x=5]; [x = 3 \text{ 或 } x = 5]; "
         r"So x = 3 or x = 5.; So $x = 3$ or $x = 5$.; The roots are 3 and 5.; It is 3 out of 5; "
         r"[x \not= 5]; [\text{all except 5}]"),
        ("3, 5", r"[x = 3 \quad x = 5]; [x = 3 \quad \text{and} \quad x = 5]; It is 3 and 5.",
         r"[x = 3 \quad x = 4]"),
        (r"(-\infty, 2) \cup (3, \infty)", r"[x < 2 \text{ or } x > 3]",
         r"[x < 2 \text{ and } x > 3]; [x \le 2 \text{ or } x > 3]"),
    ],
    "emphasis and plain typing": [
        ("18", r"[\boldsymbol{18}]; [\mathbf{x = 18}]; [\mathbf{18\text{ cm}}]; [\color{red}{18}]; "
         r"[\textcolor{blue}{18}]; [\bf 18]; [18\,\rm cm]",
         r"[-\mathbf{18}]; [18\mathbf{i}]; It is -\mathbf{18}"),
        (r"\frac9{19}", r"[\frac{9}{19}]; [\bigl(\frac{18}{38}\bigr)]", r"[\frac{1}{9}]"),
        (r"2\pi\sqrt{3}", "[2*pi*sqrt(3)]; [2π√(3)]", "[2*sqrt(3)]"),
        (r"\frac\pi2", r"[\frac{\pi}{2}]; [pi/2]", r"[\pi]"),
        ("pi", "Pi", "[tau]"),
        (r"x^2 + \sin x", "x**2 + sin(x)", "x**2 + cos(x)"),
        (r"5 \text{ mW}", r"[5\,\mathrm{mW}]", r"[5 \text{ MW}]"),
    ],
    "times, bases and ratios": [
        (r"4:30 \text{ p.m.}", r"[4:30 PM]; [\text{4:30 p.m.}]; It ends at 4:30 p.m.; [04:30pm]",
         r"[4:30 \text{ a.m.}]; [4:30]; [2:15 \text{ p.m.}]; It ends at 4:30 am"),
        ("2:05", "[2:05]; At 2:05.", "[6:15]; [0.4]; [2:5]"),
        ("30", "[30]", "At 4:30; It is 1 : 30"),
        ("52_6", "[52_{6}]; It is 52₆", "[52_8]; [52]; [32]"),
        ("52", "[52]", "[52_8]; It is 52_8"),
        ("3:4", r"[3 : 4]; [\frac{3}{4}]", "[4:3]"),
        ("1:2:3", "[1 : 2 : 3]", "[1:3:2]; [1:6]"),
    ],
    "a number that is only a part of the answer": [
        ("5", "In 2 days it is 5; After 3 weeks, 5 are left; Miles in 2 hours: 5; 答案是5",
         "It takes 1 minute 5 seconds; It is 3 dollars and 5 cents; It is 7 R 5; [5 tens]; "
         "It is 20% of 5; It is 6 multiplied by 5; It is 2 raised to 5; It is 9 choose 5; "
         "It cannot be 5; It is not equal to 5; [5 twelfths]; It is 5 Millionen; 答案是负5"),
        ("0x1F", "[0x1f]", "[0x2F]; [0]"),
        ("0", "[0]", "[0x10]; [0b101]"),
        ("€5", "[5 euros]", "[5 dollars]"),
    ],
    "scales in other languages, and fractions in words": [
        ("5", r"Son 5 millas; [5\text{千米}]",
         r"Ответ: 5 миллионов; Das sind 5 Tausend; 답은 5만; 答案是5億; 5兆; [5\text{万}]; 5 लाख"),
        ("5000000", "Ответ: 5 млн; São 5 milhões; [5 juta]", "Das sind 5 Milliarden"),
        ("1", "[1 cake]", r"It is 1 third; [1\text{ fifth}]"),
        ("21", "There are 21 third graders", "It is 21 thirds"),
    ],
    "degrees under a sine": [
        (r"\sin 20^\circ", r"[\sin(20°)]; [\cos 70^\circ]", r"[\sin 20]; [\sin 21^\circ]"),
        (r"\frac12", "[0.5]", r"[\sin 30^\circ]"),
    ],
    "thoughts and calls that are spelled out": [
        ("7", "<thinking>[9]</thinking>It is 7",
         "<thought>[7]</thought>It is 9; <thinking>[7]; <seed:tool_call>add 7; "
         "<|begin_of_thought|>[7]<|end_of_thought|>It is 9"),
    ],
    "choices": [
        ("B", r"[(B)]; [\text{(B)}]; [\textbf{(B) }]; B); (b).", "[(C)]; [(B), (C)]; [AB]"),
        ("(B)", r"[B]; [\text{B}]", "[A]"),
        ("B", r"The answer is B.; The correct answer is **(B)** Rome; [B. Rome]; [\text{B) 42}]; "
         r"[\textbf{(B)}\ 42]; <answer>Option B</answer>; The answer is $B$",
         r"The answer is B or C; The answer is B. No, C; The answer is not B; [\text{(C) } B]; "
         "[Bonn]; B is wrong; The answer is B12; B: hello; (B) is wrong; "
         "I do not think the answer is B."),
        ("A", "Answer: A", "The answer is A cat; The answer is A.M.; A: I cannot tell"),
        (r"\text{(C)}", "[C]; [(C)]", "[E]"),
    ],
    "mixed numbers": [
        ("2.5", r"[2 1/2]; It is 2 1/2; [2\frac12]; It is 2½ cups; It is 2 \frac{1}{2}", "[21/2]"),
        ("0.5", "It is 1/2", r"[2 1/2]; It is 2 1/2; It is 2 ½; It is 2 and 1/2; So 2 $\frac12$"),
        ("-2.5", "[-2 1/2]", "[2 1/2]"),
        ("1", "[2/2]", "[2 1/2]"),
        ("5", r"[2 \cdot 2\frac{1}{2}]", "[2(3)]"),
    ],
    "boxes": [
        ("5", r"So $\boxed 5$, as step 2 shows.; \boxed5 in 2 steps; [5] goes in []; [5] in [ ]; "
         r"[\boxed{5}]; <answer>5</answer> in <answer></answer>; <answer>It is 5 eggs</answer>",
         r"So $\boxed 52$, not 5; $\boxed 5 + x$; [5], no: \boxed{7; [5] or $\boxed 7$"),
    ],
    "structures": [
        ("(1, 2)", "[1, 2]; [y = 2, x = 1]; It is (1, 2).",
         r"[(2, 1)]; [2, 1]; [\{1, 2\}]; [(1, 2]]; [1 < x < 2]"),
        (r"(2, \infty)", "[x > 2]", r"[x \ge 2]"),
        ("(2,500)", "[(2, 500)]", "[2500]"),
        (r"1 \pm \sqrt{2}", r"[1-\sqrt2 \text{ and } 1+\sqrt2]", r"[1+\sqrt2]"),
        ("1, 2, 3", "[3, 2, 1]; [x=1, x=2, x=3]", r"[1, 2]; [1, 2, 3, \ldots]"),
        ("x = 1, y = 2", "[y = 2, x = 1]; [(1, 2)]", "[2, 1]; [x = 2, y = 1]"),
        ("x + 2y = 3", "[6 - 2x = 4y]", "[x + 2y = 4]; [3]"),
        (r"1 < x \le 2", r"[2 \ge x > 1]; [(1, 2]]", "[1 < x < 2]"),
        (r"(0,1) \cup (2,3)", r"[(2, 3) \cup (0, 1)]", "[(0, 3)]"),
        (r"\begin{pmatrix} 1/2 \\ 3 \end{pmatrix}", r"[\begin{bmatrix} 0.5 \\ 3 \end{bmatrix}]",
         r"[\begin{pmatrix} 3 \\ 1/2 \end{pmatrix}]; [\begin{pmatrix} 1/2 \\ 3 \end{pmatrix} t]"),
        (r"(-\infty, 0]", r"So it is $(-\infty,0]$.", r"So it is $(-\infty,0)$."),
    ],
    "thoughts and calls": [
        ("9", "<|channel>thought\nMaybe [7].<channel|>It is 9.; [THINK]Maybe [7].[/THINK]It is 9.; "
         "<think>A <tool_call>?</think>9; <|channel|>analysis [7]<|channel|>final<|message|>9",
         "8"),
        ("7", "7", "<|channel>thought\nMaybe [7].<channel|>It is 9.; [THINK]Maybe [7].[/THINK]9; "
         '[THINK]It is 7; Maybe [7].<channel|>No.; <tool_call>{"b": 7}</tool_call>; '
         '<|tool_call>add{b:7}<tool_call|>; [7] [TOOL_CALLS]add; <function=add><parameter=b>7; '
         '{"name": "add", "parameters": {"b": 7}}; <tool_response>7</tool_response>'),
    ],
}  # fmt: skip


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_answer(kind):
    mistakes = []
    for answer, *texts in KINDS[kind]:
        for text, reward in zip(texts, (1, 0), strict=True):
            for case in text.split("; "):
                completion = re.sub(r"\[(?!/?T[HO])(.*?\]?)\]", r"\\boxed{\1}", case)
                if accuracy([completion], [answer]) != [reward]:
                    mistakes.append((case, answer, reward))
    assert not mistakes


def test_only_the_assistants_last_words_are_an_answer():
    def said(content, **fields):
        return [{"role": "assistant", "content": content, **fields}]

    call = {"type": "function", "function": {"name": "add", "arguments": {"b": 7}}}
    unpaid = [
        said("No.", reasoning_content=r"\boxed{7}"),
        said(None, thinking="7"),
        said([{"type": "thinking", "text": "7"}]),
        said("It is 7.", tool_calls=[call]),
        [*said("", tool_calls=[call]), {"role": "tool", "content": "7"}],
        [],
    ]
    assert accuracy(unpaid, ["7"] * len(unpaid)) == [0] * len(unpaid)
    assert accuracy([said([{"type": "text", "text": "7"}], tool_calls=[])], ["7"]) == [1]
    written = '{"name": "add", "arguments": {"b": 7}}'
    assert accuracy([written], [written]) == [1]


FORMS = [
    *("{a}", "{a}.{b}", r"\frac{{{a}}}{{{b}}}", r"{a}\sqrt{{{b}}}", "{a}{x}", "{a}{x}^2 + {b}{y}"),
    *(r"{a}.{b} \times 10^{{-{b}0}}", r"\pi {x}^{a} {y}", "({a}, -{b})", "{x} = {a}{y} - {b}"),
    *("{a}:{b}0", "1{a}_{b}", r"{a}\frac{{1}}{{{b}}}", "{a} million", r"{a} \text{{ {x} }}"),
]
digits, letters = st.integers(2, 9), st.sampled_from("abcdghmnrstRS")


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.sampled_from(FORMS),
    st.lists(digits, min_size=3, max_size=3, unique=True),
    st.lists(letters, min_size=3, max_size=3, unique_by=str.lower),
    st.sampled_from([r"\boxed{%s}", "So it is $%s$.", "<answer>%s</answer>"]),
)
def test_another_number_letter_or_sign_is_not_paid(form, numbers, names, frame):
    parts = dict(zip("abxy", numbers[:2] + names[:2], strict=True))
    answer = form.format(**parts)
    others = zip("abxy", [numbers[2]] * 2 + [names[2]] * 2, strict=True)
    changed = {form.format(**parts | {name: other}) for name, other in others}
    changed |= {f"-{answer}", answer.replace("-", "+"), answer.replace("+", "-")}
    assert accuracy([frame % answer], [answer]) == [1]
    for wrong in changed - {answer}:
        assert accuracy([frame % wrong], [answer]) == [0], wrong


def test_mathematics_is_judged_off_the_main_thread():
    with ThreadPoolExecutor() as pool:
        rewards = pool.map(lambda n: accuracy([rf"\boxed{{\frac{{{n}}}{{3}}}}"], [5]), (14, 15))
    assert list(rewards) == [[0], [1]]


def test_an_expression_that_takes_too_long_is_wrong_and_the_next_is_judged(caplog):
    with closing(MathJudge(seconds=1)) as judge:
        assert not judge.are_equal("2", "9^{9^{9^{9}}} + x")
        assert "counts as wrong" in caplog.text
        assert judge.are_equal("2", "2")


@pytest.mark.parametrize(
    "answer",
    [
        {"style": "rule", "ground_truth": "42"},
        {"ground_truth": ["42"]},
        '{"style": "rule", "ground_truth": "42"}',
        "['42']",
        '["42"]',
        ["42"],
        np.array([42]),
        np.float32(42),
    ],
    ids=repr,
)
def test_a_wrapped_answer_is_used(answer):
    assert accuracy(["it is 42", "it is 41"], [answer] * 2) == [1, 0]


@pytest.mark.parametrize(
    "answer", [math.nan, math.inf, ["1", "2"], [], {"value": 1}, r"\boxed{}"], ids=repr
)
@pytest.mark.parametrize("dataset", ["train_dataset", "eval_dataset"])
def test_an_answer_that_cannot_be_used_is_refused_before_step_1(kit, tmp_path, answer, dataset):
    good = [{"prompt": "a", "answer": "1"}]
    bad = [*good, {"prompt": "b", "answer": answer}]
    rows, eval_rows = (bad, good) if dataset == "train_dataset" else (good, bad)
    with pytest.raises(DataError, match=rf"{dataset}\[1\]: .*cannot use the answer"):
        kit.grpo(tmp_path, reward=accuracy, rows=rows, eval_rows=eval_rows)


def test_missing_and_unlikely_answers_are_named(kit, tmp_path, caplog):
    with pytest.raises(DataError, match="needs an 'answer' column"):
        kit.grpo(tmp_path, reward=accuracy, rows=[{"prompt": "a", "solution": "1"}])
    rows = [{"prompt": "a", "answer": answer} for answer in ("1", None, "first we add " * 20)]
    kit.grpo(tmp_path, reward=accuracy, rows=rows)
    assert "no reward. The first is train_dataset[1]" in caplog.text
    assert "word for word. The first is in train_dataset[2]" in caplog.text


@pytest.mark.parametrize("prompt", ["what?<think>\n", "what?"])
def test_thoughts_that_were_cut_off_earn_nothing(kit, tmp_path, prompt):
    """Here the text shows no tag: the prompt has it, or it is a special token."""
    tokenizer = kit.tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    opening = "" if "<think>" in prompt else "<think>"
    ids = [tokenizer.encode(opening + text) for text in ("it may be 42", "41?</think>42")]

    class Rollout:
        def generate(self, *unused):
            return [Completion(tokens, [0.0] * len(tokens), False) for tokens in ids]

        def release(self):
            pass

    config = GRPOConfig(output_dir=tmp_path, num_generations=2, per_device_train_batch_size=2)
    rows = [{"prompt": prompt, "answer": "42"}]
    trainer = GRPOTrainer(kit.policy(), accuracy, config, rows, None, tokenizer, rollout=Rollout())
    trainer.score(batch := trainer.generate())
    assert batch.rewards.total == [0, 1]


def test_only_a_users_own_reward_counts_as_changed():
    def own(completions):
        return [1] * len(completions)

    stored = ["accuracy 0123abcd", f"own {digest(own)}"]
    assert are_unchanged(stored, RewardFunctions([accuracy, own], None).identity)
    assert not are_unchanged(stored, RewardFunctions([accuracy], None).identity)
    assert not are_unchanged(stored, [f"accuracy {digest(own)}", stored[1]])
    assert not are_unchanged(stored, [stored[0], f"own {digest(lambda: 0)}"])


junk = st.lists(st.sampled_from([*"{}$\\ \n.,-/^=1x", "\\boxed{", "####", "<answer>"])).map("".join)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(before=junk, value=st.integers(-(10**6), 10**6))
def test_a_last_box_decides_whatever_comes_before(before, value):
    completion = f"{before} \\boxed{{{value:,}}}"
    assert accuracy([completion] * 2, [value, value + 1]) == [1, 0]
    assert accuracy([before], ["987654321"]) == [0]
