//! Values whose structs lack some of a column's fields, which schema evolution allows.

use arrow::array::{Array, ArrayRef, AsArray, StructArray};
use arrow::buffer::NullBuffer;
use arrow::compute::{is_null, nullif};
use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::{Result as PlanResult, ScalarValue};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility, lit,
};
use dredge_common::schema::{Matching, conform};
use dredge_common::{Result, fail};
use std::sync::Arc;

/// The last argument of each is a null that stands for a type.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Purpose {
    Pad,
    Graft,
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Fill {
    purpose: Purpose,
    signature: Signature,
}

fn function(purpose: Purpose) -> ScalarUDF {
    let arguments = if purpose == Purpose::Pad { 2 } else { 3 };
    Fill { purpose, signature: Signature::any(arguments, Volatility::Immutable) }.into()
}

pub fn functions() -> [ScalarUDF; 2] {
    [Purpose::Pad, Purpose::Graft].map(function)
}

/// `have`, with the fields that only `wanted` has, at any depth.
fn padded_type(have: &DataType, wanted: &DataType) -> DataType {
    let part = |have: &FieldRef, wanted: &FieldRef| {
        Arc::new(Field::clone(have).with_data_type(padded_type(have.data_type(), wanted.data_type())))
    };
    match (have, wanted) {
        (DataType::Struct(have), DataType::Struct(wanted)) => {
            let own = have.iter().map(|field| match Matching::Name.partner(wanted, 0, field) {
                Some(partner) => part(field, &wanted[partner]),
                None => field.clone(),
            });
            let missing = wanted.iter().filter(|field| Matching::Name.partner(have, 0, field).is_none());
            DataType::Struct(own.chain(missing.cloned()).collect())
        }
        (DataType::List(have), DataType::List(wanted)) => DataType::List(part(have, wanted)),
        (DataType::Map(have, sorted), DataType::Map(wanted, _))
            if let (DataType::Struct(pair), DataType::Struct(wanted)) = (have.data_type(), wanted.data_type()) =>
        {
            let pair = DataType::Struct(pair.iter().zip(wanted).map(|(have, wanted)| part(have, wanted)).collect());
            DataType::Map(Arc::new(Field::clone(have).with_data_type(pair)), *sorted)
        }
        _ => have.clone(),
    }
}

/// A value of type `have`, with nulls in the fields that only `wanted` has. A null struct stays null.
pub fn padded(value: Expr, have: &DataType, wanted: &DataType) -> Result<Expr> {
    Ok(match padded_type(have, wanted) {
        same if same == *have => value,
        kind => function(Purpose::Pad).call(vec![value, lit(ScalarValue::try_from(&kind)?)]),
    })
}

/// Elements of arrays and maps have no old counterpart, so only structs within structs count.
fn lacks_fields(have: &DataType, wanted: &DataType) -> bool {
    let (DataType::Struct(have), DataType::Struct(wanted)) = (have, wanted) else { return false };
    wanted.iter().any(|field| {
        let partner = Matching::Name.partner(have, 0, field);
        partner.is_none_or(|partner| lacks_fields(have[partner].data_type(), field.data_type()))
    })
}

/// `new`, which was made from a value of type `given`, with `old`'s values in the fields that `given` lacks.
pub fn grafted(new: Expr, old: Expr, given: &DataType, wanted: &DataType) -> Result<Expr> {
    Ok(match lacks_fields(given, wanted) {
        true => function(Purpose::Graft).call(vec![new, old, lit(ScalarValue::try_from(given)?)]),
        false => new,
    })
}

fn graft(new: &ArrayRef, old: &ArrayRef, given: &DataType) -> Result<ArrayRef> {
    let (DataType::Struct(fields), true) = (given, lacks_fields(given, new.data_type())) else {
        return Ok(new.clone());
    };
    let (Some(new), Some(old)) =
        (new.as_struct_opt(), old.as_struct_opt().filter(|old| old.data_type() == new.data_type()))
    else {
        fail!(Request, "only two structs of one type can be grafted")
    };
    let member = |of: &StructArray, position: usize| nullif(of.column(position), &is_null(of)?);
    let part = |(position, field): (usize, &FieldRef)| match Matching::Name.partner(fields, 0, field) {
        Some(partner) => graft(&member(new, position)?, &member(old, position)?, fields[partner].data_type()),
        None => Ok(member(old, position)?),
    };
    let parts = new.fields().iter().enumerate().map(part).collect::<Result<_>>()?;
    let nulls = new.nulls().zip(old.nulls()).map(|(new, old)| NullBuffer::new(new.inner() | old.inner()));
    Ok(Arc::new(StructArray::try_new(new.fields().clone(), parts, nulls)?))
}

impl ScalarUDFImpl for Fill {
    fn name(&self) -> &str {
        match self.purpose {
            Purpose::Pad => "dredge_pad",
            Purpose::Graft => "dredge_graft",
        }
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, types: &[DataType]) -> PlanResult<DataType> {
        Ok(types[usize::from(self.purpose == Purpose::Pad)].clone())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> PlanResult<ColumnarValue> {
        let array = |position: usize| call.args[position].to_array(call.number_rows);
        Ok(ColumnarValue::Array(match self.purpose {
            Purpose::Pad => conform(&array(0)?, call.return_type(), Matching::Name)?,
            Purpose::Graft => graft(&array(0)?, &array(1)?, &call.args[2].data_type())?,
        }))
    }
}
