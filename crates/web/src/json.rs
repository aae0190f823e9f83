//! How arguments and errors cross between JavaScript and Rust.

use serde::de::DeserializeOwned;
use surefoot::devices::json::problem;
use surefoot::{Error, ErrorKind};
use wasm_bindgen::JsValue;

pub fn thrown(error: Error) -> JsValue {
    let mut fields = problem(error.problem());
    fields["kind"] = format!("{:?}", error.kind()).into();
    fields.to_string().into()
}

pub fn parse<T: DeserializeOwned>(json: &str) -> Result<T, JsValue> {
    serde_json::from_str(json).map_err(|error| {
        let why = error.to_string();
        let why = why.rsplit_once(" at line ").map_or(why.as_str(), |(start, _)| start);
        thrown(Error::new(ErrorKind::Usage, "cannot use those arguments", why, "See the package's types."))
    })
}
