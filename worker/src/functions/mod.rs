//! Spark's functions and casts, as loops over Arrow arrays.
//!
//! A [`Kernel`] names the kinds of its arguments, and gets them cast by Spark's rules. It depends on
//! nothing but its arguments: the session's time zone comes as the type of a null timestamp, so a
//! plan means the same on any worker.

mod arrays;
mod call;
mod cast;
mod format;
mod from_json;
mod hash;
mod json;
mod lambdas;
mod maps;
mod numbers;
mod patterns;
mod regexp;
mod spell;
mod text;
mod time;
mod time_pattern;
mod types;
mod url;
mod variant;
pub(crate) mod zone;

pub use cast::{cast, convert, fits};
pub use lambdas::with_lambdas;
pub use numbers::with_one_nan;
pub use types::{is_variant, spark_name, timestamp, wider};

use arrow::array::{Array, ArrayRef};
use arrow::datatypes::{DataType, Field, FieldRef};
use call::Call;
use datafusion::common::{Result as PlanResult, ScalarValue};
use datafusion::logical_expr::{
    ColumnarValue, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};
use dredge_common::{Error, Result};
use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

/// Before a kernel's name, it gives the name in a plan.
pub const PREFIX: &str = "spark_";

enum Gives {
    Type(DataType),
    /// A timestamp in the session's zone.
    Instant,
    /// The type of this argument.
    Like(usize),
    By(fn(&[DataType]) -> Result<DataType>),
    /// The first argument's type, with the digits that the second leaves.
    Rounded,
}

const TEXT: Gives = Gives::Type(DataType::Utf8View);
const INT: Gives = Gives::Type(DataType::Int32);
const LONG: Gives = Gives::Type(DataType::Int64);
const BOOLEAN: Gives = Gives::Type(DataType::Boolean);
const DATE: Gives = Gives::Type(DataType::Date32);
const TEXTS: Gives = Gives::By(|_| Ok(types::list_of(DataType::Utf8View)));

pub struct Kernel {
    name: &'static str,
    /// Whether a null of the session's timestamp type goes before the arguments.
    pub is_zoned: bool,
    /// Words that [`types::of_arguments`] knows.
    takes: Vec<&'static str>,
    /// Whether the last argument may come any number of times.
    repeats: bool,
    gives: Gives,
    run: fn(&Call) -> Result<ArrayRef>,
}

/// `takes` may start with `zone` and end with `...`.
fn kernel(name: &'static str, takes: &'static str, gives: Gives, run: fn(&Call) -> Result<ArrayRef>) -> Kernel {
    let words = takes.trim_start_matches("zone").trim_end_matches("...").split_whitespace().collect();
    Kernel { name, is_zoned: takes.starts_with("zone"), takes: words, repeats: takes.ends_with("..."), gives, run }
}

static KERNELS: LazyLock<BTreeMap<&str, Kernel>> = LazyLock::new(|| {
    let families = [
        arrays::kernels(),
        format::kernels(),
        from_json::kernels(),
        hash::kernels(),
        json::kernels(),
        maps::kernels(),
        numbers::kernels(),
        regexp::kernels(),
        text::kernels(),
        time::kernels(),
        time_pattern::kernels(),
        url::kernels(),
        variant::kernels(),
    ];
    families.into_iter().flatten().map(|kernel| (kernel.name, kernel)).collect()
});

impl Kernel {
    pub fn named(name: &str) -> Option<&'static Self> {
        KERNELS.get(name)
    }

    pub fn all() -> impl Iterator<Item = &'static Self> {
        KERNELS.values()
    }

    pub fn name(&self) -> &'static str {
        self.name
    }

    pub fn accepts(&self, count: usize) -> bool {
        count == self.takes.len() || (self.repeats && count + 1 >= self.takes.len())
    }

    pub fn function(&'static self) -> ScalarUDF {
        let signature = Signature::one_of(
            vec![
                datafusion::logical_expr::TypeSignature::VariadicAny,
                datafusion::logical_expr::TypeSignature::Nullary,
            ],
            Volatility::Immutable,
        );
        Function { name: format!("{PREFIX}{}", self.name), kernel: self, signature }.into()
    }

    /// The session's timestamp type, and the types that the other arguments are cast to.
    fn types(&self, given: &[FieldRef]) -> Result<(DataType, Vec<DataType>)> {
        let mut given: Vec<DataType> = given.iter().map(|field| field.data_type().clone()).collect();
        let instant = if self.is_zoned && !given.is_empty() { given.remove(0) } else { types::timestamp(Some("UTC")) };
        if !self.accepts(given.len()) {
            dredge_common::fail!(Request, "it does not take {} arguments", given.len());
        }
        types::of_arguments(&self.takes, &given, &instant).map(|types| (instant, types))
    }

    fn result_type(&self, arguments: &ReturnFieldArgs) -> Result<DataType> {
        let (instant, types) = self.types(arguments.arg_fields)?;
        match &self.gives {
            Gives::Type(kind) => Ok(kind.clone()),
            Gives::Instant => Ok(instant),
            Gives::Like(position) => Ok(types[*position].clone()),
            Gives::By(rule) => rule(&types),
            Gives::Rounded => numbers::rounded_type(&types[0], arguments.scalar_arguments.get(1).copied().flatten()),
        }
    }

    fn invoke(&self, call: &ScalarFunctionArgs) -> Result<ColumnarValue> {
        let (instant, types) = self.types(&call.arg_fields)?;
        let values = &call.args[usize::from(self.is_zoned)..];
        let is_constant = values.iter().all(|value| matches!(value, ColumnarValue::Scalar(_)));
        let prepared = |(value, kind): (&ColumnarValue, &DataType)| match value {
            ColumnarValue::Array(array) => cast(array, kind, false),
            ColumnarValue::Scalar(scalar) => cast(&scalar.to_array()?, kind, false),
        };
        let gives = call.return_type();
        let result = (self.run)(&Call {
            args: values.iter().zip(&types).map(prepared).collect::<Result<_>>()?,
            rows: if is_constant { 1 } else { call.number_rows },
            gives,
            instant: &instant,
            zone: zone::Zone::of(&instant)?,
        })?;
        let result = if result.data_type() == gives { result } else { cast(&result, gives, false)? };
        Ok(match is_constant {
            true => ColumnarValue::Scalar(ScalarValue::try_from_array(&result, 0)?),
            false => ColumnarValue::Array(result),
        })
    }
}

struct Function {
    name: String,
    kernel: &'static Kernel,
    signature: Signature,
}

impl std::fmt::Debug for Function {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.name)
    }
}

impl PartialEq for Function {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Function {}

impl std::hash::Hash for Function {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl ScalarUDFImpl for Function {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> PlanResult<DataType> {
        Err(Error::internal("a kernel's type comes from its fields").into())
    }

    fn return_field_from_args(&self, arguments: ReturnFieldArgs) -> PlanResult<FieldRef> {
        let kind = self.kernel.result_type(&arguments).map_err(|error| error.within(self.kernel.name))?;
        Ok(Arc::new(Field::new(&self.name, kind, true)))
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> PlanResult<ColumnarValue> {
        Ok(self.kernel.invoke(&call).map_err(|error| error.within(self.kernel.name))?)
    }
}
