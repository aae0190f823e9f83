//! Compiles a template so that each of its operations first passes its operands by the meter.
//!
//! MiniJinja counts steps but not bytes, and a loop that doubles a string needs only forty steps to take all
//! memory. Its instructions are not a stable interface, which is why the workspace pins its minor version.

use minijinja::machinery::{self, CodeGenerator, Instruction, Instructions, Token, WhitespaceConfig};
use minijinja::{Error, ErrorKind, Value};

use super::meter;
use super::python::{self, refusal};
use crate::template_source::SIZE_LIMIT;

/// The parser and the compiler recurse once for each of these, so they are bounded to protect the stack.
const MOST_OPERATORS_IN_A_TAG: usize = 500;
const MOST_ELIFS: usize = 200;

/// As transformers sets up Jinja.
pub(super) const WHITESPACE: WhitespaceConfig =
    WhitespaceConfig { keep_trailing_newline: false, lstrip_blocks: true, trim_blocks: true };

/// Checks a template, and returns the text that [`instructions`] takes.
pub(super) fn prepare(source: &str) -> Result<String, Error> {
    if source.len() as u64 > SIZE_LIMIT {
        return Err(refusal(format!("it is {} bytes long, and the limit is {SIZE_LIMIT}", source.len())));
    }
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    #[cfg(not(target_family = "wasm"))]
    let source = super::scans::search_once(source);
    let (mut prepared, mut copied) = (String::new(), 0);
    let (mut previous, mut operators, mut elifs) = (Token::BlockEnd, 0, 0);
    for token in machinery::tokenize(&source, false, Default::default(), WHITESPACE) {
        let (token, span) = token?;
        let replacement = match (&previous, &token) {
            // These mark the assistant's part for training, and change nothing in the text.
            (Token::BlockStart, Token::Ident("generation")) => Some("if true".to_owned()),
            (Token::BlockStart, Token::Ident("endgeneration")) => Some("endif".to_owned()),
            (Token::ParenOpen | Token::Comma, Token::Mul) => None,
            // `"a" * 100000000` would be worked out while compiling, where there is no meter.
            (_, Token::Mul) => Some(format!("|{} *", meter::UNCHANGED)),
            _ => None,
        };
        if let Some(replacement) = replacement {
            prepared.extend([&source[copied..span.start_offset as usize], &replacement]);
            copied = span.end_offset as usize;
        }
        match token {
            Token::BlockStart | Token::VariableStart => operators = 0,
            Token::Ident("elif") => elifs += 1,
            Token::Str(_) | Token::String(_) | Token::Int(_) | Token::Comma | Token::Colon => {}
            _ => operators += 1,
        }
        if operators > MOST_OPERATORS_IN_A_TAG || elifs > MOST_ELIFS {
            return Err(refusal(format!(
                "by line {} it is past the limit of {MOST_OPERATORS_IN_A_TAG} names and operators in a tag, \
                 or of {MOST_ELIFS} elifs",
                span.start_line
            )));
        }
        previous = token;
    }
    prepared.push_str(&source[copied..]);
    instructions(&prepared)?;
    Ok(prepared)
}

/// The metered instructions of a prepared template.
pub(super) fn instructions(source: &str) -> Result<Instructions<'_>, Error> {
    let mut generator = CodeGenerator::new("template", source);
    generator.compile_stmt(&machinery::parse(source, "template", Default::default(), WHITESPACE)?);
    let (plain, _) = &mut generator.finish();
    #[cfg(not(target_family = "wasm"))]
    super::scans::end_early(plain);

    let has_markup = (0..)
        .map_while(|index| plain.get(index))
        .any(|it| matches!(it, Instruction::ApplyFilter("safe" | "e" | "escape", ..)));

    let mut metered = Instructions::new("template", source);
    let mut moved_to = Vec::with_capacity(plain.len() + 1);
    for (index, instruction) in (0..).map_while(|index| Some((index, plain.get(index)?))) {
        moved_to.push(metered.len() as u32);
        let line = plain.get_line(index).unwrap_or(0) as u16;
        let mut expanded = expand(instruction)?;
        if has_markup && matches!(instruction, Instruction::Add) {
            use Instruction::*;
            let filter = |name, operands| ApplyFilter(name, Some(operands), u8::MAX);
            expanded.splice(..0, [filter(python::BEFORE_ADDING, 2), UnpackLists(1), DiscardTop]);
            expanded.push(filter(python::AFTER_ADDING, 2));
        }
        // A slice is lazy, so the meter would make a list of it for each item that is looked up.
        if matches!(instruction, Instruction::Slice)
            && matches!(plain.get(index + 1), Some(Instruction::StoreLocal(_) | Instruction::Jump(_)))
        {
            expanded.extend(expand(&Instruction::ApplyFilter(meter::UNCHANGED, Some(1), u8::MAX))?);
        }
        for instruction in expanded {
            metered.add_with_line(instruction, line);
        }
    }
    moved_to.push(metered.len() as u32);
    for index in 0..metered.len() as u32 {
        use Instruction::*;
        if let Some(
            Iterate(target)
            | Jump(target)
            | JumpIfFalse(target)
            | JumpIfFalseOrPop(target)
            | JumpIfTrueOrPop(target)
            | BuildMacro(_, target, _),
        ) = metered.get_mut(index)
        {
            *target =
                *moved_to.get(*target as usize).ok_or_else(|| refusal("it has a break outside a loop"))?;
        }
    }
    Ok(metered)
}

/// Whether the template ever looks at this variable.
pub(super) fn reads(code: &Instructions, variable: &str) -> bool {
    let mut all = (0..).map_while(|index| code.get(index));
    all.any(|instruction| matches!(instruction, Instruction::Lookup(name) if *name == variable))
}

/// Every string that the template has in its text.
pub(super) fn literals<'a>(code: &'a Instructions) -> impl Iterator<Item = String> + 'a {
    (0..).map_while(|index| code.get(index)).filter_map(|instruction| match instruction {
        Instruction::LoadConst(value) => Some(value.to_string()),
        Instruction::GetAttr(name) => Some((*name).to_owned()),
        _ => None,
    })
}

/// An instruction, after those that gather its operands, hand them to the meter and put them back.
fn expand<'a>(instruction: &Instruction<'a>) -> Result<Vec<Instruction<'a>>, Error> {
    use Instruction::*;
    // A count of `None` lies on the stack, above the operands.
    let (operation, operands) = match *instruction {
        EmitRaw(text) => return Ok([vec![LoadConst(text.into())], expand(&Emit)?].concat()),
        Emit => (meter::TEXT, Some(1)),
        StringConcat => (meter::TEXT, Some(2)),
        Add => ("+", Some(2)),
        Mul => ("*", Some(2)),
        Eq | Ne | Gt | Gte | Lt | Lte | In | CompareAndPreserve(_) => ("==", Some(2)),
        GetItem => ("[]", Some(2)),
        Slice => ("[:]", Some(4)),
        SetAttr(_) => (meter::STORE, Some(2)),
        BuildList(count) => ("()", count),
        BuildMap(pairs) => ("{}", Some(2 * pairs)),
        UnpackLists(count) => ("(*)", Some(count)),
        CallFunction(_, count) | CallObject(count) => ("()", count.map(usize::from)),
        ApplyFilter(name, count, _) | PerformTest(name, count, _) | CallMethod(name, count) => {
            (name, count.map(usize::from))
        }
        CallBlock(_) | LoadBlocks | Include(_) | FastSuper => {
            return Err(Error::new(
                ErrorKind::SyntaxError,
                "a chat template cannot use blocks or other files",
            ));
        }
        _ => return Ok(vec![instruction.clone()]),
    };
    let mut expanded = vec![
        BuildList(operands),
        LoadConst(Value::from(operation)),
        ApplyFilter(meter::CHARGE, Some(2), u8::MAX),
        UnpackLists(1),
    ];
    expanded.extend(operands.map(|_| DiscardTop));
    expanded.push(instruction.clone());
    Ok(expanded)
}
