# mypy: ignore-errors
"""The GPU kernel of divergence.py, which has the formulas. Each program takes one row, in three passes over it:

1. The largest logit and the sum of the exponentials of each model, from which the log-probabilities follow.
2. The two KL divergences from the mix.
3. The gradient, which needs the student's KL.
"""

import math

import triton
import triton.language as tl

_LOGITS_AT_ONCE = 2048
_LOGITS_A_WARP = 128  # With twice as many, one variant spills registers on the newest GPUs.


def launch(
    student,
    teacher,
    labels,
    figures,
    words,
    beta,
    temperature,
    label_weight,
    student_scale,
    student_softcap,
    teacher_scale,
    teacher_softcap,
    with_gradient,
) -> None:
    """Runs the kernel. The arguments are those of divergence.py's reference, and each row has to be contiguous."""
    block = min(_LOGITS_AT_ONCE, triton.next_power_of_2(words))
    teacher_share = beta or 1.0
    student_share = (1 - beta) or 1.0
    _divergence_kernel[(len(labels),)](
        student,
        student.stride(0),
        teacher,
        teacher.stride(0),
        labels,
        figures,
        1 / temperature,
        float(label_weight),
        float(student_share),
        float(teacher_share),
        math.log(student_share),
        math.log(teacher_share),
        float(student_scale),
        float(student_softcap or 1),
        float(teacher_scale),
        float(teacher_softcap or 1),
        WORDS=words,
        BLOCK=block,
        IS_FORWARD=beta == 0,
        IS_REVERSE=beta == 1,
        CAPS_STUDENT=student_softcap is not None,
        CAPS_TEACHER=teacher_softcap is not None,
        WITH_GRADIENT=with_gradient,
        num_warps=max(1, block // _LOGITS_A_WARP),
    )


@triton.jit
def _divergence_kernel(
    student,
    student_stride,
    teacher,
    teacher_stride,
    labels,
    figures,
    inverse_temperature,
    label_weight,
    student_share,
    teacher_share,
    log_student_share,
    log_teacher_share,
    student_scale,
    student_cap,
    teacher_scale,
    teacher_cap,
    WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
    IS_FORWARD: tl.constexpr,
    IS_REVERSE: tl.constexpr,
    CAPS_STUDENT: tl.constexpr,
    CAPS_TEACHER: tl.constexpr,
    WITH_GRADIENT: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    student += row * student_stride
    teacher += row * teacher_stride
    label = tl.load(labels + row)

    # Each sum is of `exp(logit - top)`, and is rescaled whenever the top rises.
    student_top = float("-inf")
    teacher_top = float("-inf")
    student_sum = 0.0
    untempered_sum = 0.0
    teacher_sum = 0.0
    label_logit = 0.0
    for start in range(0, WORDS, BLOCK):
        word = start + tl.arange(0, BLOCK)
        inside = word < WORDS
        of_student = _logits(student + word, inside, student_scale, student_cap, CAPS_STUDENT)
        label_logit += tl.sum(tl.where(word == label, of_student, 0.0))
        of_student = tl.where(inside, of_student, float("-inf"))
        top = tl.maximum(student_top, tl.max(of_student))
        student_sum = _rescaled_sum(student_sum, student_top, top, of_student, inverse_temperature)
        untempered_sum = _rescaled_sum(untempered_sum, student_top, top, of_student, 1.0)
        student_top = top

        of_teacher = _logits(teacher + word, inside, teacher_scale, teacher_cap, CAPS_TEACHER)
        of_teacher = tl.where(inside, of_teacher, float("-inf"))
        top = tl.maximum(teacher_top, tl.max(of_teacher))
        teacher_sum = _rescaled_sum(teacher_sum, teacher_top, top, of_teacher, inverse_temperature)
        teacher_top = top
    student_log_sum = tl.log(student_sum)
    teacher_log_sum = tl.log(teacher_sum)
    untempered_log_sum = tl.log(untempered_sum)

    teacher_kl = 0.0
    student_kl = 0.0
    for start in range(0, WORDS, BLOCK):
        word = start + tl.arange(0, BLOCK)
        inside = word < WORDS
        of_student = _logits(student + word, inside, student_scale, student_cap, CAPS_STUDENT)
        of_teacher = _logits(teacher + word, inside, teacher_scale, teacher_cap, CAPS_TEACHER)
        log_p = tl.where(inside, of_student - student_top, 0.0) * inverse_temperature - student_log_sum
        log_q = tl.where(inside, of_teacher - teacher_top, 0.0) * inverse_temperature - teacher_log_sum
        log_m = _log_mix(log_p, log_q, log_student_share, log_teacher_share, IS_FORWARD, IS_REVERSE)
        if not IS_REVERSE:
            teacher_kl += tl.sum(tl.where(inside, tl.exp(log_q) * (log_q - log_m), 0.0))
        if not IS_FORWARD:
            student_kl += tl.sum(tl.where(inside, tl.exp(log_p) * (log_p - log_m), 0.0))
    tl.store(figures + 2 * row, teacher_share * teacher_kl + student_share * student_kl)
    tl.store(figures + 2 * row + 1, untempered_log_sum - (label_logit - student_top))

    if WITH_GRADIENT:
        factor = student_share * (1 - label_weight) * inverse_temperature
        for start in range(0, WORDS, BLOCK):
            word = start + tl.arange(0, BLOCK)
            inside = word < WORDS
            of_student = _logits(student + word, inside, student_scale, student_cap, CAPS_STUDENT)
            of_teacher = _logits(teacher + word, inside, teacher_scale, teacher_cap, CAPS_TEACHER)
            below_top = tl.where(inside, of_student - student_top, 0.0)
            log_p = below_top * inverse_temperature - student_log_sum
            log_q = tl.where(inside, of_teacher - teacher_top, 0.0) * inverse_temperature - teacher_log_sum
            if IS_FORWARD:
                gradient = tl.exp(log_p) - tl.exp(log_q)
            else:
                log_m = _log_mix(log_p, log_q, log_student_share, log_teacher_share, IS_FORWARD, IS_REVERSE)
                gradient = tl.exp(log_p) * (log_p - log_m - student_kl)
            of_label = tl.exp(below_top - untempered_log_sum) - tl.where(word == label, 1.0, 0.0)
            gradient = (factor * gradient + label_weight * of_label) * student_scale
            if CAPS_STUDENT:
                tanh = of_student / student_cap
                gradient *= 1 - tanh * tanh
            tl.store(student + word, gradient.to(student.dtype.element_ty), inside)


@triton.jit
def _logits(places, inside, scale, softcap, HAS_SOFTCAP: tl.constexpr):
    """Loads a part of a head's output, and returns its logits in fp32."""
    logits = tl.load(places, inside, 0).to(tl.float32) * scale
    if HAS_SOFTCAP:
        logits = softcap * (2 * tl.sigmoid(2 * logits / softcap) - 1)  # This is `softcap * tanh(logits / softcap)`.
    return logits


@triton.jit
def _rescaled_sum(total, old_top, top, logits, inverse_temperature):
    """Moves a sum of exponentials from one top to another, and adds those of `logits`."""
    return total * tl.exp((old_top - top) * inverse_temperature) + tl.sum(tl.exp((logits - top) * inverse_temperature))


@triton.jit
def _log_mix(log_p, log_q, log_student_share, log_teacher_share, IS_FORWARD: tl.constexpr, IS_REVERSE: tl.constexpr):
    """Returns the logarithm of the mix of both distributions."""
    if IS_FORWARD:
        log_m = log_p
    elif IS_REVERSE:
        log_m = log_q
    else:
        of_student = log_p + log_student_share
        of_teacher = log_q + log_teacher_share
        log_m = tl.maximum(of_student, of_teacher) + tl.log(1 + tl.exp(-tl.abs(of_student - of_teacher)))
    return log_m
