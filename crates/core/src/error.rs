//! Errors that say what failed, why, and what to do.

use std::fmt;

/// The result of anything in Surefoot that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The class of an [`Error`], for programs that react to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting is out of range, or settings contradict each other.
    Usage,
    /// The device is missing or broken, or refuses the work.
    Device,
    /// The device has too little memory.
    OutOfMemory,
    /// The model is missing, damaged, unsupported or past a stated limit.
    Model,
    /// A prompt, a token or an input file is missing, damaged or past a stated limit.
    Input,
    /// The tokens do not fit in the context.
    ContextLength,
    /// Sizes that must agree do not.
    Shape,
    /// A tensor has too many or too few dimensions, or lacks the one that was named.
    Dimension,
    /// Number types that must agree do not, or the device lacks one.
    DType,
    /// Values cannot be quantized as was asked.
    Quantization,
    /// A file of tensors is damaged or unsupported.
    Serialization,
    /// A result is infinite or not a number.
    NotFinite,
    /// The disk or the network failed.
    Io,
    /// The caller asked for the work to stop.
    Cancelled,
    /// Surefoot broke one of its own rules.
    Internal,
}

/// A fault in three parts, which print as "what: why. fix".
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    what: String,
    why: String,
    fix: String,
}

impl Problem {
    /// `what` and `why` are clauses with no full stop; `fix` is one or more whole sentences.
    pub fn new(what: impl Into<String>, why: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { what: what.into(), why: why.into(), fix: fix.into() }
    }

    /// What failed.
    pub fn what(&self) -> &str {
        &self.what
    }

    /// Its cause.
    pub fn why(&self) -> &str {
        &self.why
    }

    /// What to do about it.
    pub fn fix(&self) -> &str {
        &self.fix
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}. {}", self.what, self.why.trim_end_matches('.'), self.fix)
    }
}

/// A [`Problem`] with its [`ErrorKind`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    problem: Box<Problem>,
    /// What was expected, and what was found.
    mismatch: Option<Box<[String; 2]>>,
}

impl Error {
    /// The three texts are those of [`Problem::new`].
    pub fn new(
        kind: ErrorKind,
        what: impl Into<String>,
        why: impl Into<String>,
        fix: impl Into<String>,
    ) -> Self {
        Self::from_problem(kind, Problem::new(what, why, fix))
    }

    /// Gives a problem its class.
    pub fn from_problem(kind: ErrorKind, problem: Problem) -> Self {
        Self { kind, problem: Box::new(problem), mismatch: None }
    }

    /// An error whose cause is that `actual` was found in place of `expected`.
    #[doc(hidden)]
    pub fn mismatch(
        kind: ErrorKind,
        what: impl Into<String>,
        expected: impl fmt::Display,
        actual: impl fmt::Display,
        fix: impl Into<String>,
    ) -> Self {
        let mismatch = Some(Box::new([expected.to_string(), actual.to_string()]));
        Self { mismatch, ..Self::new(kind, what, format!("expected {expected}, found {actual}"), fix) }
    }

    /// The shape, type, device or range that was needed, if the error is that another was found.
    pub fn expected(&self) -> Option<&str> {
        self.mismatch.as_deref().map(|[expected, _]| expected.as_str())
    }

    /// What was found in place of [`expected`](Self::expected).
    pub fn actual(&self) -> Option<&str> {
        self.mismatch.as_deref().map(|[_, actual]| actual.as_str())
    }

    /// A fault of Surefoot's own, which no input should be able to cause.
    #[doc(hidden)]
    pub fn internal(what: impl Into<String>, why: impl Into<String>) -> Self {
        Self::new(ErrorKind::Internal, what, why, "This is a bug in Surefoot; please report it.")
    }

    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// What failed, why, and what to do.
    pub fn problem(&self) -> &Problem {
        &self.problem
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.problem.fmt(f)
    }
}

impl std::error::Error for Error {}

/// A size that prints in decimal units, such as "16.4 GB".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let size = self.0 as f64;
        let text = match self.0 {
            0..1_000 => format!("{} B", self.0),
            1_000..999_500 => format!("{:.0} kB", size / 1e3),
            999_500..999_500_000 => format!("{:.0} MB", size / 1e6),
            999_500_000..999_950_000_000 => format!("{:.1} GB", size / 1e9),
            _ => format!("{:.1} TB", size / 1e12),
        };
        f.pad(&text)
    }
}
