"""The paper's rules. A trace names each rewrite by one of these, or by one that a pass states."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rule:
    name: str
    title: str
    statement: str


def rule(name: str, title: str, statement: str) -> Rule:
    """Declare a rule, for the trace."""
    return Rule(name, title, statement)


F1 = rule("F1", "identity", "φ(a, ..., a) = a")
F2 = rule("F2", "distribution", "f(φ(a, b)) = φ(f(a), f(b))")
F3 = rule("F3", "commutation", "φ[not c](a, b) = φ[c](b, a)")
F4 = rule(
    "F4", "loop entry", "φL(p, d) is p in the first iteration, and the last iteration's d after it"
)
F5 = rule("F5", "loop exit", "φL'(p, d) is d at exit, if d is p before the first iteration")
C1 = rule("C1", "distribution over one argument", "f(x, φ(a, b)) = φ(f(x, a), f(x, b))")
C2 = rule("C2", "derivative of a branch", "∂φ(a, b) = φ(∂a, ∂b)")
C3 = rule("C3", "exchange of branches", "φ1(φ2(a, b), c) = φ2(φ1(a, c), φ1(b, c))")
C4 = rule("C4", "merge of branches", "φ1(φ2(a, b), φ2(a, c)) = φ2(a, φ1(b, c))")
C5 = rule("C5", "general loop", "n times d = f(φL(p, d)) gives f^[n](p)")
C6 = rule("C6", "affine loop", "n times d = a·φL(p, d) + b gives aⁿ·p + Σ a^i·b")
C7 = rule("C7", "forced loop", "n times d = a·φL(p, d) + b[i] gives aⁿ·p + Σ a^i·b[n-1-i]")
C8 = rule(
    "C8",
    "varying loop",
    "n times d = a[i]·φL(p, d) + b[i] gives p·Π a[i] + Σ b[i]·Π[j > i] a[j]",
)
C9 = rule("C9", "power loop", "n times d = a·φL(p, d)^b gives a^(Σ b^i)·p^(bⁿ)")
