//! What `explain` says of the name of a cause.

use kernproof_cases::Tag;
use kernproof_judge::{ARITHMETIC_CAUSES, GENERAL_CAUSES};
use kernproof_reference::Operation;

use crate::case_runner::{INTERMITTENT, STATE_BETWEEN_CALLS};

/// Every cause, with its description. Operations may each have one of the same name.
pub fn all() -> Vec<(String, String)> {
    let mut all = Vec::new();
    let mut add = |name: &str, text: String| all.push((name.to_owned(), text));
    for cause in GENERAL_CAUSES {
        add(cause.name, format!("A fault: {}. {}", cause.summary, cause.advice));
    }
    for cause in &ARITHMETIC_CAUSES {
        let what = cause
            .phrase
            .replace("up to {}", "more than the default")
            .replace("{}", "a narrower type");
        add(
            cause.name,
            format!(
                "Coarse arithmetic, not a fault: the kernel {what}. Probes measured that on the path of the \
             failing call, and the result passes once it is allowed for. To accept it, declare the key `{}` \
             of the precision, or run with --precision measured. `kernproof probe` prints the line to paste.",
                cause.key
            ),
        );
    }
    for op in Operation::all() {
        for confusion in op.confusions() {
            let evidence = match confusion.is_fitted() {
                true => "The wrong rows that were looked at match the reference with that change",
                false => "The whole output matches the reference with that change",
            };
            add(
                confusion.name,
                format!(
                    "A fault in {}: the kernel {}. {evidence}.",
                    op.name(),
                    confusion.explanation
                ),
            );
        }
    }
    for tag in Tag::ALL {
        let advice = match tag.is_routine() {
            true => "Inference engines make such calls, so this can spoil a served model's output.",
            false => "Not every caller needs this.",
        };
        add(
            &tag.to_string(),
            format!(
                "The kernel {}. It passed the same values without that demand. {advice} If yours never \
                 does, --skip-tag {tag} leaves such cases out.",
                tag.shortcoming()
            ),
        );
    }
    add(INTERMITTENT, "The same inputs were right in one run and failed in another. That is a race, or a fault of \
        the machine. --repeat makes each call several times; on NVIDIA, try compute-sanitizer's racecheck.".into());
    add(STATE_BETWEEN_CALLS, "Each call passes in a fresh process, but fails after another. The kernel keeps \
        something from the earlier call, such as a plan, a cached pointer or a workspace that it does not clear.".into());
    all
}

/// The descriptions of a cause, or of several joined by `+`. `None` if one has no such name.
pub fn describe(names: &str) -> Option<String> {
    let all = all();
    let one = |name: &str| {
        let texts = Vec::from_iter(
            all.iter().filter(|cause| cause.0 == name).map(|cause| cause.1.as_str()),
        );
        (!texts.is_empty()).then(|| format!("{name}\n{}", texts.join("\n")))
    };
    Some(names.split('+').map(one).collect::<Option<Vec<_>>>()?.join("\n\n"))
}
