"""The expected scores are model-labelled. The golds have the forms of MATH, AIME, OlympiadBench and Minerva."""

import pytest

from envs.quant_desk import prepare_task, score_completion
from envs.rewards.constant_baseline import score_constant_answers
from envs.tasks import Task

# A gold, its correct answers and its incorrect answers, separated by " ;; ". Each answer is graded inside a box.
CASES = [
    ("7", r"7.0 ;; 007 ;; +7 ;; \text{7} ;; \mathbf{7} ;; n = 7 ;; \alpha=7 ;; \sqrt{49} ;; (7) ;; 3+4=7 ;; m+n=7",
     r"7 i ;; 7 x ;; 7 m ;; 7! ;; 7\pi ;; 7 xy ;; 7ab ;; -7 ;; \pm7 ;; 7, 8 ;; 7^2 ;; 7\mathrm{i} ;; 7 e ;; 7.0001"),
    ("7", r"7\text{ cm} ;; 7\,\mathrm{m\,s^{-1}} ;; 7 \text{ N} \cdot \text{m} ;; 7^\circ ;; \$7 ;; \textbf{(B) } 7",
     r"2x=7 ;; x^2=7 ;; x>7 ;; x \ne 7 ;; 7\text{ million} ;; 7 \text{ or more} ;; 7_8 ;; 9-2 ;; 7 abc"),
    ("7", "7 kg", r"\sin 7 ;; 7k ;; 7 \mu ;; 7 mgh"),
    ("7", r"7 cm ;; 7\text{ apples} ;; 7^{\text{}1} ;; x \approx 7 ;; \log_2 128 ;; |-7| ;; \lfloor 7.5 \rfloor",
     r"7\sqrt{x} ;; \text{not } 7 ;; 7 \text{ and } 8 ;; 7/x ;; x=7, y=7 ;; 7 1 ;; [7, 7] ;; 7\theta"),
    ("720", r"6! ;; \binom{10}{3} \cdot 6 ;; 7.2 \times 10^2", r"6!! ;; 720!"),
    ("033", "33", "330 ;; 3"),
    (r"25,\!000", r"25000 ;; 25{,}000 ;; 25,000 ;; 25\,000 ;; 25 000 ;; 25\text{ thousand}", "25 ;; 25, 0"),
    ("3.2e-19", r"3.2 \times 10^{-19} ;; 32\cdot10^{-20}\text{ C} ;; \frac{3.2}{10^{19}}", r"3.2\times10^{-18} ;; 0"),
    ("8 (plums)", r"8 ;; 8\text{ plums}", r"9 ;; 8\text{ figs}"),
    (r"15\text{ cm}^2", r"15 ;; 15 \text{ square centimeters} ;; 15\,\mathrm{cm^2}", r"15\text{ m}^2 ;; 225 ;; 15 cm"),
    (r"4\sqrt{5}\text{ feet}", r"\sqrt{80} ;; 4\sqrt5 \text{ ft}", r"4 ;; 4\sqrt5\text{ inches}"),
    (r"35\%", r"35 ;; 0.35 ;; 35\text{ percent} ;; \frac{7}{20}", r"3.5 ;; 0.35\% ;; 3500"),
    (r"75^{\circ}", r"75 ;; 75\degree ;; 75 \text{ degrees} ;; \angle ABC = 75^\circ", r"75\text{ radians} ;; 105"),
    (r"\frac{1}{2}", r"\sin 30^\circ ;; \cos\frac{\pi}{3} ;; 2^{-1} ;; ½ ;; .5 ;; 50\% ;; \frac 1 2", r"\sin 30 ;; 2"),
    (r"\frac{2}{3}", r"0.\overline{6} ;; \frac23 \approx 0.667 ;; \frac{4}{6}=\frac{2}{3}",
     r"0.667 ;; 0.6666666666666667 ;; \frac23 = 0.7 ;; \frac23 \approx 5"),
    (r"3\frac{1}{5}", r"3.2 ;; \frac{16}{5} ;; 3 1/5 ;; 3\tfrac15", r"\frac35 ;; \frac{31}{5} ;; 3*\frac15"),
    (r"-1\frac{1}{4}", "-1.25", "-0.75"),
    (r"\frac{\sqrt{6}}{3}", r"\sqrt{\frac23} ;; \frac{2}{\sqrt6} ;; √6/3 ;; sqrt(6)/3", r"0.8165 ;; \sqrt{2}"),
    (r"\sqrt{2}+\sqrt{3}", r"\sqrt{5+2\sqrt6} ;; \frac{1}{\sqrt3-\sqrt2}", r"\sqrt5 ;; 3.1462643699419723423291350657"),
    (r"\sqrt[3]{-27}", "-3", "3"),
    (r"2\sqrt[3]{2}", r"\sqrt[3]{16} ;; 2^{4/3}", r"2\sqrt2"),
    (r"12\pi", r"\pi \cdot 12 ;; 12 \pi \text{ cm} ;; 12pi ;; 12\pi \approx 37.7", r"12 ;; 37.699 ;; 12\pi^2"),
    (r"1,000\pi", r"1000\pi", r"\pi"),
    (r"2^{2023}-1", r"-1+2^{2023} ;; 2\cdot 4^{1011}-1", r"2^{2023} ;; 2^{2022}"),
    (r"10^{150}", r"100^{75}", r"\sqrt{10^{300}+1} ;; 10^{150}+10^{-150}"),
    (r"\frac{1}{7^{90}}", r"7^{-90}", r"0 ;; 7^{-91}"),
    (r"e^{-400}", r"\frac{1}{e^{400}} ;; \exp(-400)", r"0 ;; e^{-401}"),
    (r"3\ln 2", r"\ln 8 ;; \ln(2^3) ;; \ln{8}", r"\ln 6 ;; \log 8 ;; (\ln 2)^3"),
    (r"\log_{3} 5", r"\frac{\ln 5}{\ln 3} ;; \frac{\log 5}{\log 3}", r"\log_5 3"),
    (r"6-2i", r"2(3-i) ;; -2i+6 ;; 6 - 2\mathrm{i}", r"6+2i ;; 6 ;; 4"),
    (r"e^{i\pi/3}", r"\frac12+\frac{\sqrt3}{2}i", r"\frac12-\frac{\sqrt3}{2}i"),
    (r"\infty", r"+\infty ;; ∞ ;; \text{infinity}", r"-\infty ;; \frac10"),
    (r"x^2-5x+6", r"(x-2)(x-3) ;; 6-5x+x² ;; f(x)=x^2-5x+6 ;; x**2-5*x+6", r"(x+2)(x+3) ;; y^2-5y+6 ;; x^2-5x+6=0"),
    (r"\frac{a+b}{ab}", r"\frac1a+\frac1b", r"\frac{1}{a+b} ;; \frac{A+B}{AB}"),
    (r"M - m", r"-m+M", r"m - M ;; 0"),
    ("R", "R", "r"),
    (r"2 \pi \sqrt{\frac{L}{g}}", r"2\pi\frac{\sqrt L}{\sqrt g} ;; T=2\pi\sqrt{L/g}",
     r"2\pi\sqrt{g/L} ;; 2\pi\sqrt{l/g}"),
    (r"\frac{1}{2} m v_{0}^{2}", r"\frac{mv_0^2}{2} ;; 0.5 m v_0^2", r"\frac12 ;; \frac12 m v^2 ;; \frac12 m v_1^2"),
    (r"\frac{3}{2} N", r"1.5N", r"\frac32"),
    (r"\frac{\hbar \omega}{2}", r"\frac12\omega\hbar ;; \hbar ω/2", r"\frac{h\omega}{2} ;; \frac{\hbar\Omega}{2}"),
    (r"|x|", r"\sqrt{x^2} ;; \left|-x\right|", r"x ;; -x"),
    (r"|x-20|", r"|20-x|", r"20-x ;; x-20"),
    (r"\sin 2x", r"2\sin x\cos x ;; \sin(2x)", r"2\sin x ;; x\sin 2"),
    (r"\cos^2 t", r"1-\sin^2 t ;; (\cos t)^2 ;; \cos(t)^2", r"\cos t^2 ;; \cos 2t"),
    (r"\arctan 2", r"\tan^{-1}(2)", r"\cot 2"),
    (r"(n-1) 2^{n}+1", r"n2^n-2^n+1", r"(n-1)2^{n+1}+1"),
    (r"\binom{n}{2}", r"\frac{n(n-1)}{2} ;; {n \choose 2}", r"\frac{n(n+1)}{2} ;; \frac n2"),
    (r"\left\lfloor\frac{n}{2}\right\rfloor+1", r"\lceil\frac{n+1}{2}\rceil", r"\frac n2+1 ;; \lceil n/2\rceil+1"),
    (r"\binom{m}{n}", r"\frac{m!}{n!(m-n)!} ;; \binom{m}{m-n}", r"\binom{m}{n+1} ;; 0"),
    (r"2^{2^n}+1", r"1+4^{2^{n-1}}", r"2^{2^n}-1 ;; 4^n+1"),
    (r"\frac{\sqrt3}{2}", r"e=\frac{\sqrt3}{2} ;; \text{Area} = \frac12\sqrt3", r"\sqrt{\frac32} ;; \frac{\sqrt3}{2}x"),
    (r"\sqrt{1-x^2}", r"\sqrt{(1-x)(1+x)}", r"\sqrt{x^2-1} ;; 1-x"),
    (r"\ln|x|", r"\frac12\ln(x^2)", r"\ln(2x) ;; \ln x"),
    (r"5\,\mu\text{m}", r"5 ;; 5 \mu \mathrm{m}", r"5\text{ m}"),
    (r"\frac{1}{2} at^2", r"\frac{t^2a}{2}", r"\frac12"),
    (r"\frac{3}{2}", r"\frac32\text{ eV} ;; 1.5 kg", r"\frac32 mg ;; \frac32 eV ;; \frac32 at ;; \frac32 axy"),
    (r"11^{\text{th}}\text{ grade}", r"11 ;; 11th", "12th"),
    (r"\{x \mid x>4\}", r"(4,\infty) ;; x>4", r"[4,\infty)"),
    (r"1+\{x\}", r"1 + \{x\}", "x+1"),
    (r"$f(x)=2x$,$f(x)=-2x$", r"f(x)=\pm2x ;; f(x)=-2x\text{ or }f(x)=2x", "f(x)=2x"),
    ("A", r"(A) -1 ;; \text{A - Rome}", "A - 1 ;; (A) + 1 ;; A + B"),
    (r"(-1)^n", r"(-1)^{n+2}", r"1 ;; -1"),
    ("x=4", "4 ;; x = 4.0 ;; 4=x", "y=4 ;; x=-4 ;; x<4"),
    ("y=-3x+2", "3x+y=2 ;; y=2-3x ;; 2-3x ;; 6x+2y-4=0", "y=3x+2 ;; 2 ;; z=-3x+2 ;; y>-3x+2"),
    (r"\frac{x^2}{4}+y^2=1", r"x^2+4y^2=4", r"1 ;; x^2+y^2=4 ;; 0=0"),
    ("-7,2", r"2, -7 ;; \{2,-7\} ;; x=2 \text{ or } x=-7 ;; x_1=-7, x_2=2 ;; 2 \text{ and } -7",
     r"2 ;; -7.2 ;; 7,-2 ;; -7,2,3 ;; (-7,2) ;; 2,2"),
    ("12,5", "5, 12", "12.5 ;; 125"),
    ("1 200", "1200", "1"),
    ("45,135", r"135^\circ, 45^\circ ;; 45135", "45"),
    (r"2 \pm \sqrt{7}", r"2-\sqrt7, 2+\sqrt7 ;; x=\frac{4\pm\sqrt{28}}{2}", r"2+\sqrt7 ;; -2\pm\sqrt7"),
    (r"(1,-2,\frac12)", r"(1, -2, 0.5) ;; x=1, y=-2, z=1/2 ;; (a,b,c)=(1,-2,.5) ;; \langle 1,-2,1/2\rangle",
     r"(-2,1,0.5) ;; (1,-2) ;; \{1,-2,0.5\} ;; y=1, x=-2, z=0.5"),
    ("a=1, b=6", "b=6, a=1 ;; (1,6)", "a=6, b=1 ;; (6,1) ;; 6, 1"),
    ("(1,4),(4,1)", r"(4,1), (1,4) ;; \{(1,4),(4,1)\}", "(1,4) ;; (1,1),(4,4)"),
    ("(2,100)", "(2, 100)", "2100 ;; 2,100"),
    (r"(-1,5]", r"-1<x\le5 ;; x\in(-1,5] ;; 5 \geq t > -1", r"[-1,5] ;; (-1,5) ;; -1\le x<5"),
    (r"a \geqslant 2", r"[2,+\infty) ;; 2\le a", r"a>2 ;; a\le2 ;; 2 ;; b\ge2"),
    (r"(-\infty,0)\cup[3,\infty)", r"[3,\infty)\cup(-\infty,0) ;; x<0\text{ or }x\ge3", r"(-\infty,0)\cup(3,\infty)"),
    (r"(-\infty,\infty)", r"\mathbb{R}", r"(0,\infty)"),
    (r"\emptyset", r"\varnothing", "0"),
    ("x+y<3", "3>y+x ;; 2x+2y<6", r"x+y>3 ;; x+y\le3 ;; -x-y<-3"),
    ("\\begin{pmatrix}\n1/2 & 0 \\\\\n-3 & 1\n\\end{pmatrix}",
     r"\begin{bmatrix}0.5&0\\-3&1\\\end{bmatrix} ;; \frac12\begin{pmatrix}1&0\\-6&2\end{pmatrix}"
     r" ;; \left(\begin{array}{cc}\frac12&0\\-3&1\end{array}\right)",
     r"\begin{pmatrix}1/2&-3\\0&1\end{pmatrix} ;; \begin{vmatrix}1/2&0\\-3&1\end{vmatrix} ;; (1/2,0,-3,1)"),
    (r"\begin{pmatrix} 4 \\ -1 \end{pmatrix}", "(4,-1)", r"\begin{pmatrix}4&-1\end{pmatrix} ;; (-1,4)"),
    ("2103_4", "2103_{4} ;; 2103", "2103_5 ;; 2130_4"),
    (r"\text{(D)}", r"D ;; \textbf{(D) } 9 ;; \text{D. Oslo} ;; \mathrm{D}", r"B ;; (D), (E) ;; D \text{ or } A ;; AD"),
    (r"\textbf{(A)}\ 2\sqrt2", r"A ;; \sqrt8 ;; (A)\ \sqrt{8}", r"B ;; (B)\ 2\sqrt2 ;; 2"),
    (r"\text{Evelyn}", r"evelyn ;; \textbf{Evelyn}", "Evenly ;; Eve"),
    ("no", r"\text{No}", "on ;; yes"),
    ("2021-03-04", "2021-03-04", "2021-04-03 ;; 2014"),
    ("B12", "B12", "12B"),
    (r"4:30\text{ p.m.}", r"4:30 \text{ p.m.}", r"4:30\text{ a.m.} ;; 2:15"),
]  # fmt: skip


def make_task(gold):
    return prepare_task(Task(task_id="t", prompt="p", gold=gold))


@pytest.mark.parametrize(("gold", "correct", "incorrect"), CASES)
def test_default_grader_accepts_only_equivalent_answers(gold, correct, incorrect):
    task = make_task(gold)
    expected = dict.fromkeys([gold, *correct.split(" ;; ")], 1) | dict.fromkeys(incorrect.split(" ;; "), 0)
    assert {answer: score_completion(task, rf"Hence $\boxed{{{answer}}}$.", "text") for answer in expected} == expected


@pytest.mark.parametrize(
    ("gold", "completion", "expected"),
    [
        ("6", r"Either $\boxed{4}$ or $\boxed{6}$.", 0),
        ("4", r"Either $\boxed{4}$ or $\boxed{6}$.", 0),
        ("6", r"\boxed{4}, or maybe \boxed{6}", 0),
        ("6", "\\boxed{4}\n\\boxed{5}\n\\boxed{6}", 0),
        ("4,6", r"$x = \boxed{6}$ and $x = \boxed{4}$", 1),
        ("0.2", r"\boxed{\frac15} or \boxed{0.2}", 1),
        ("6", "\\[\\boxed{6}\\]\n\\[\\boxed{6}\\]", 1),
        ("6", r"First \boxed{4}. Adding 2 gives \boxed{6}.", 1),
        ("6", r"Thus $\boxed 6$.", 1),
        ("6", r"Thus $\boxed 6\pi$.", 0),
        ("6", "<answer>\n6\n</answer>", 1),
        ("6", "<reasoning>Answer: 5</reasoning><answer>Final answer: 6 cats</answer>", 1),
        ("6", "<answer>6", 0),
        ("6", "<answer>6</answer> No: \\boxed{7}", 0),
        ("6", "[THINK]The answer is 6.", 0),
        ("6", "[THINK]The answer is 5.[/THINK]6", 1),
        ("6", "<seed:think>\\boxed{6}", 0),
        ("6", "<|channel|>analysis<|message|>The answer is 6.", 0),
        ("6", "\\boxed{6}\nThe answer is an even number.", 1),
        ("6", "\\boxed{6}\nHmm, the answer is 8.", 0),
        ("6", "The answer is 6. Actually, it is 8.", 0),
        ("6", "\\boxed{6}\nI made a mistake above.", 0),
        ("6", "\\boxed{6}\nWait, let me check: 2 * 3 = 6. Yes.", 1),
        ("6", "My answer is 6, which is 2 * 3.", 1),
        ("6", "Final Answer: The final answer is $6$. I hope it is correct.", 1),
        ("6", "所以答案为\uff1a6。", 1),
        ("6", "Answer: 6 m", 1),
        ("6", r"Answer: $\sqrt{36}$ m per day.", 1),
        ("6", "The answer is 6, not 7.", 1),
        ("6", "Answer: 6 x", 0),
        ("6", "Answer: $6!$", 0),
        ("6", "Answer: 6 factorial", 0),
        ("6", "Answer: 6 is wrong", 0),
        ("B", "Answer: B) Lima", 1),
        ("B", "Answer: Option B", 1),
        ("B", "Answer: (B) or (C)", 0),
        (r"So it is $\boxed{\{1, 2\}}$.", r"\boxed{\{2, 1\}}", 1),
        (r"So it is $\boxed{5\text{ m}}$.", r"\boxed{5}", 1),
        ("(1,2)", "Answer:\n$$\n\\begin{pmatrix}\n1 \\\\\n2\n\\end{pmatrix}\n$$", 1),
    ],
)
def test_completion_is_scored_by_its_final_answer(gold, completion, expected):
    assert score_completion(make_task(gold), completion, "text") == expected


def test_json_answer_is_graded_by_equivalence():
    assert score_completion(make_task(r"\sqrt{8}"), '{"answer": "2*sqrt(2)"}', "json") == 1


def test_answer_is_not_executed(tmp_path):
    path = tmp_path / "created"
    code = f"__import__('pathlib').Path('{path}').touch()"
    for answer in (code, rf"x_{{{code}}}", rf"\begin{{pmatrix}}{code}\end{{pmatrix}}", rf"\sqrt{{\text{{{code}}}}}"):
        assert score_completion(make_task("x+1"), rf"\boxed{{{answer}}}", "text") == 0
    assert not path.exists()


@pytest.mark.parametrize(
    "fragment", ["9^", "(", "1,", "1+", "a ", "1 a", "\\boxed{", "\\boxed{1} ", "\\begin{", "\\frac{", "\ud800", "*"]
)
def test_repetitive_answer_scores_zero(fragment):
    for count in (120, 20_000):
        for gold in ("7", "x+7"):
            assert score_completion(make_task(gold), f"Answer: {fragment * count}8", "text") == 0


def test_constant_baseline_scores_formula_golds():
    tasks = [make_task(gold) for gold in (r"2\sqrt{3}", r"2 \sqrt{3}", "5")]
    best_answer, _, results = score_constant_answers(tasks, 1)
    assert (best_answer, [is_solved for is_solved, _ in results]) == (r"2\sqrt{3}", [True, True, False])
