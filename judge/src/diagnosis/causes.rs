//! The causes that belong to no one operation, with what `kernproof explain` says of them.

/// A cause that any operation can have.
pub struct General {
    pub name: &'static str,
    /// What a report says, before the details.
    pub summary: &'static str,
    /// How it is recognised, and where to look in the kernel.
    pub advice: &'static str,
}

pub const GENERAL_CAUSES: [&General; 11] = [
    &CONSTANT_FACTOR,
    &NEVER_WRITTEN,
    &ZERO_ROWS,
    &NAN_ON_EMPTY_ROWS,
    &EMPTY_ROWS,
    &OTHER_HEAD,
    &OTHER_SEQUENCE,
    &OTHER_ROW,
    &SUM_STALLS,
    &SUM_OVERFLOWS,
    &BETTER_LEFT_OUT,
];

pub const CONSTANT_FACTOR: General = General {
    name: "constant-factor",
    summary: "the output is off by a constant factor",
    advice: "Divided by that factor, every element is within its budget. Look for a scale that is \
        missing, applied twice or inverted, or for a wrong constant. No precision excuses it.",
};

pub const NEVER_WRITTEN: General = General {
    name: "never-written",
    summary: "some elements were never written",
    advice: "Each wrong element still holds the bits that its buffer started with. Look at the size of \
        the grid, the guard of the last tile, and paths that return early.",
};

pub const ZERO_ROWS: General = General {
    name: "rows-are-zero",
    summary: "some rows are all zeros, as if they were never written",
    advice: "Each wrong row is zero, and other rows are not. If the kernel clears its output first, it \
        never reached these rows: look at the size of the grid and the bounds of its loops.",
};

pub const NAN_ON_EMPTY_ROWS: General = General {
    name: "nan-on-empty-rows",
    summary: "rows that have nothing to sum are NaN",
    advice: "Only rows without a key or another term are wrong. Their largest score is -inf and their \
        denominator is 0, so guard -inf minus -inf and the division.",
};

pub const EMPTY_ROWS: General = General {
    name: "empty-rows-wrong",
    summary: "only the rows that have nothing to sum are wrong",
    advice: "Such a row must be 0, with an LSE of -inf. A finite number in place of -inf in the mask \
        gives it the mean of V.",
};

pub const OTHER_HEAD: General = General {
    name: "rows-of-another-head",
    summary: "rows hold the results of another head",
    advice: "Each wrong row that was looked at is the right result of another head of its token. Look \
        at how a head's number is made from the work item, and at the output's head stride.",
};

pub const OTHER_SEQUENCE: General = General {
    name: "rows-of-another-sequence",
    summary: "rows hold the results of another sequence",
    advice: "Each wrong row that was looked at is the right result of a row of another sequence. Look \
        at the offsets of the sequences, and at any order that the scheduler gives them.",
};

pub const OTHER_ROW: General = General {
    name: "rows-misplaced",
    summary: "rows hold the results of other rows",
    advice: "Each wrong row that was looked at is the right result of another row. Look at the index \
        and the strides with which rows are loaded and stored.",
};

pub const SUM_STALLS: General = General {
    name: "sum-stalls",
    summary: "a long sum stops growing",
    advice: "Probes show a running sum with few bits, and every wrong element is too small. Once the \
        sum is large, each new term is rounded away. That loses more than any declaration allows: \
        keep the sum in f32, or add it to one in f32 every few tiles.",
};

pub const SUM_OVERFLOWS: General = General {
    name: "sum-overflows",
    summary: "a sum overflows",
    advice: "Probes show a running sum in f16, and elements are infinite although the result is in \
        range. The sum passes 65,504 before it is normalised or scaled: keep it in f32.",
};

pub const BETTER_LEFT_OUT: General = General {
    name: "better-candidates-left-out",
    summary: "the selection is well formed, but lacks candidates that beat its entries",
    advice: "A tiny margin points to scores that were rounded before they were ranked. A large one \
        points to candidates that were never looked at, or to a bucket that overflowed.",
};
