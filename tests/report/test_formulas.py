import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure

from fedrac.report.drawing import for_latex, house_style, render, typeset


@pytest.mark.parametrize(
    ("label", "latex"),
    [
        (r"$\lambda = 0.5$, a_b", r"$\lambda = 0.5$, a\_b"),
        ("$5 to $10", r"\$5 to \$10"),
        ("$5-$10, or $x^2$", r"\$5-\$10, or $x^2$"),
        ("[a] 5% #1 R&D", r"{[}a{]} 5\% \#1 R\&D"),
        (r"$\frac{$", r"\$\textbackslash{}frac\{\$"),
        (r"$\input{a}$", r"\$\textbackslash{}input\{a\}\$"),
        (r"$\text{\input a}$", r"\$\textbackslash{}text\{\textbackslash{}input a\}\$"),
        ("λ≤1, $x_β$", r"{\ensuremath{\lambda}}{\ensuremath{\le}}1, $x_{\ensuremath{\beta}}$"),
        ("a\n\nb", "a  b"),
    ],
)
def test_formulas_pass_and_all_else_is_escaped(label, latex):
    assert for_latex(label) == latex


def test_a_label_wraps_round_its_formulas():
    assert typeset(r"costs $5 when $a + b = \pi$ holds", 14, 3) == (
        "costs \\$5 when\n$a + b = \\pi$\nholds"
    )


def test_a_setting_that_is_too_long_for_a_line_breaks_before_its_value():
    assert typeset("critic_target=monte-carlo, a=1", 18, 3) == "critic_target=\nmonte-carlo, a=1"


@settings(max_examples=40, deadline=None)
@given(st.lists(st.sampled_from(["$", "$x$", "\\", r"\pi", *"{}^_% 5\n\0旺"]), max_size=9))
def test_no_label_breaks_a_figure(parts):
    with house_style(math=True):
        figure = Figure((1, 1), layout="none")
        figure.text(0, 0, typeset("".join(parts), 6, 3))
        assert render(figure).startswith(b"\x89PNG")
