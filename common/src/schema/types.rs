//! Delta's types, as the log spells them and as Arrow holds them.

use crate::{Error, Kind, Result, fail};
use arrow::datatypes::{self as arrow_types, DataType, TimeUnit};
use parquet::arrow::PARQUET_FIELD_ID_META_KEY;
use serde_json::{Map, Value, json};
use std::sync::Arc;

const PHYSICAL_NAME: &str = "delta.columnMapping.physicalName";
pub(super) const COLUMN_ID: &str = "delta.columnMapping.id";
pub(super) const NESTED_IDS: &str = "delta.columnMapping.nested.ids";

#[derive(Debug, Clone, PartialEq)]
pub enum Type {
    Boolean,
    Byte,
    Short,
    Integer,
    Long,
    Float,
    Double,
    Decimal(u8, u8),
    String,
    Binary,
    Date,
    Timestamp,
    TimestampNtz,
    Variant,
    Void,
    Struct(Vec<Field>),
    Array { element: Box<Type>, nullable: bool },
    Map { key: Box<Type>, value: Box<Type>, nullable: bool },
}

#[derive(Debug, Clone, PartialEq)]
pub struct Field {
    pub name: String,
    pub kind: Type,
    pub nullable: bool,
    pub metadata: Map<String, Value>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Schema(pub Vec<Field>);

/// Which Arrow form of a type is meant.
#[derive(Debug, Clone, Copy)]
pub enum Naming<'a> {
    /// As queries see it, with timestamps in this time zone.
    Logical(&'a str),
    /// As files hold it.
    Physical { mapped: bool },
}

const PRIMITIVES: [(Type, &str, &str); 14] = [
    (Type::Boolean, "boolean", "BOOLEAN"),
    (Type::Byte, "byte", "TINYINT"),
    (Type::Short, "short", "SMALLINT"),
    (Type::Integer, "integer", "INT"),
    (Type::Long, "long", "BIGINT"),
    (Type::Float, "float", "FLOAT"),
    (Type::Double, "double", "DOUBLE"),
    (Type::String, "string", "STRING"),
    (Type::Binary, "binary", "BINARY"),
    (Type::Date, "date", "DATE"),
    (Type::Timestamp, "timestamp", "TIMESTAMP"),
    (Type::TimestampNtz, "timestamp_ntz", "TIMESTAMP_NTZ"),
    (Type::Variant, "variant", "VARIANT"),
    (Type::Void, "void", "VOID"),
];

/// The position of the field with this name, in any letter case.
pub fn find(fields: &[Field], name: &str) -> Option<usize> {
    let folded = name.to_lowercase();
    fields.iter().position(|field| field.name.to_lowercase() == folded)
}

impl Type {
    /// A type without parts, by its name in the log or in SQL.
    pub fn primitive(name: &str) -> Option<Self> {
        let known =
            |(_, logged, sql): &(Type, &str, &str)| logged.eq_ignore_ascii_case(name) || sql.eq_ignore_ascii_case(name);
        PRIMITIVES.into_iter().find(known).map(|(kind, ..)| kind)
    }

    pub fn decimal(precision: u64, scale: u64) -> Result<Self> {
        if !(1..=38).contains(&precision) || scale > precision {
            fail!(
                Request,
                "DECIMAL({precision},{scale}) is not a type: the precision is 1 to 38, and the scale at most that"
            );
        }
        Ok(Self::Decimal(precision as u8, scale as u8))
    }

    pub fn is_nested(&self) -> bool {
        matches!(self, Self::Struct(_) | Self::Array { .. } | Self::Map { .. } | Self::Variant)
    }

    /// Whether this type, or one within it, passes the test.
    pub fn contains(&self, test: &dyn Fn(&Type) -> bool) -> bool {
        test(self)
            || match self {
                Self::Struct(fields) => fields.iter().any(|field| field.kind.contains(test)),
                Self::Array { element, .. } => element.contains(test),
                Self::Map { key, value, .. } => key.contains(test) || value.contains(test),
                _ => false,
            }
    }

    fn from_json(json: &Value) -> Result<Self> {
        let nullable = |key: &str| json[key].as_bool().unwrap_or(true);
        let part = |key: &str| Self::from_json(&json[key]).map(Box::new);
        let name = json.as_str().or(json["type"].as_str()).unwrap_or_default();
        let numbers = name.strip_prefix("decimal(").and_then(|rest| rest.strip_suffix(')')?.split_once(','));
        if let Some((Ok(precision), Ok(scale))) = numbers.map(|(p, s)| (p.trim().parse(), s.trim().parse())) {
            return Self::decimal(precision, scale);
        }
        match name {
            "struct" => {
                let fields = json["fields"].as_array().into_iter().flatten();
                fields.map(Field::from_json).collect::<Result<_>>().map(Self::Struct)
            }
            "array" => Ok(Self::Array { element: part("elementType")?, nullable: nullable("containsNull") }),
            "map" => Ok(Self::Map {
                key: part("keyType")?,
                value: part("valueType")?,
                nullable: nullable("valueContainsNull"),
            }),
            "udt" => Self::from_json(&json["sqlType"]),
            "decimal" => Ok(Self::Decimal(10, 0)),
            _ => Self::primitive(name)
                .ok_or_else(|| Error::new(Kind::Unsupported, format!("the type {json} is not supported"))),
        }
    }

    pub(super) fn to_json(&self) -> Value {
        match self {
            Self::Decimal(precision, scale) => format!("decimal({precision},{scale})").into(),
            Self::Struct(fields) => {
                json!({"type": "struct", "fields": fields.iter().map(Field::to_json).collect::<Vec<_>>()})
            }
            Self::Array { element, nullable } => {
                json!({"type": "array", "elementType": element.to_json(), "containsNull": nullable})
            }
            Self::Map { key, value, nullable } => {
                json!({"type": "map", "keyType": key.to_json(), "valueType": value.to_json(), "valueContainsNull": nullable})
            }
            _ => PRIMITIVES.iter().find(|(kind, ..)| kind == self).map(|(_, name, _)| *name).into(),
        }
    }

    /// Every part but a map's key is nullable here; the writer enforces NOT NULL.
    pub fn to_arrow(&self, naming: Naming) -> DataType {
        let part = |name: &str, kind: &Type, nullable| arrow_types::Field::new(name, kind.to_arrow(naming), nullable);
        match self {
            Self::Boolean => DataType::Boolean,
            Self::Byte => DataType::Int8,
            Self::Short => DataType::Int16,
            Self::Integer => DataType::Int32,
            Self::Long => DataType::Int64,
            Self::Float => DataType::Float32,
            Self::Double => DataType::Float64,
            Self::Decimal(precision, scale) => DataType::Decimal128(*precision, *scale as i8),
            Self::String => DataType::Utf8View,
            Self::Binary => DataType::Binary,
            Self::Date => DataType::Date32,
            Self::Timestamp => {
                let zone = if let Naming::Logical(zone) = naming { zone } else { "UTC" };
                DataType::Timestamp(TimeUnit::Microsecond, Some(zone.into()))
            }
            Self::TimestampNtz => DataType::Timestamp(TimeUnit::Microsecond, None),
            Self::Variant => DataType::Struct(
                vec![part("metadata", &Self::Binary, false), part("value", &Self::Binary, false)].into(),
            ),
            Self::Void => DataType::Null,
            Self::Struct(fields) => DataType::Struct(fields.iter().map(|field| field.to_arrow(naming)).collect()),
            Self::Array { element, .. } => DataType::List(Arc::new(part("element", element, true))),
            Self::Map { key, value, .. } => {
                let entry = DataType::Struct(vec![part("key", key, false), part("value", value, true)].into());
                DataType::Map(Arc::new(arrow_types::Field::new("key_value", entry, false)), false)
            }
        }
    }

    /// The type that holds every value of an Arrow type.
    pub fn from_arrow(arrow: &DataType) -> Result<Self> {
        use DataType as A;
        let part = |field: &arrow_types::Field| Self::from_arrow(field.data_type()).map(Box::new);
        Ok(match arrow {
            A::Null => Self::Void,
            A::Boolean => Self::Boolean,
            A::Int8 => Self::Byte,
            A::Int16 | A::UInt8 => Self::Short,
            A::Int32 | A::UInt16 => Self::Integer,
            A::Int64 | A::UInt32 => Self::Long,
            A::UInt64 => Self::Decimal(20, 0),
            A::Float16 | A::Float32 => Self::Float,
            A::Float64 => Self::Double,
            A::Decimal32(precision, scale)
            | A::Decimal64(precision, scale)
            | A::Decimal128(precision, scale)
            | A::Decimal256(precision, scale) => {
                Self::decimal((i64::from(*precision) - i64::from(*scale).min(0)) as u64, (*scale).max(0) as u64)?
            }
            A::Utf8 | A::LargeUtf8 | A::Utf8View => Self::String,
            A::Binary | A::LargeBinary | A::BinaryView | A::FixedSizeBinary(_) => Self::Binary,
            A::Date32 | A::Date64 => Self::Date,
            A::Timestamp(_, Some(_)) => Self::Timestamp,
            A::Timestamp(_, None) => Self::TimestampNtz,
            A::Dictionary(_, values) => Self::from_arrow(values)?,
            // No other struct of ours has fields that are not nullable.
            A::Struct(_) if *arrow == Self::Variant.to_arrow(Naming::Logical("UTC")) => Self::Variant,
            A::Struct(fields) => Self::Struct(Schema::from_arrow(fields)?.0),
            A::List(element) | A::LargeList(element) | A::FixedSizeList(element, _) => {
                Self::Array { element: part(element)?, nullable: true }
            }
            A::Map(entry, _) => match entry.data_type() {
                A::Struct(pair) if pair.len() == 2 => {
                    Self::Map { key: part(&pair[0])?, value: part(&pair[1])?, nullable: true }
                }
                other => fail!(Request, "{other} is not a map's entry"),
            },
            other => fail!(Request, "Delta has no type for {other}; cast it"),
        })
    }
}

impl std::fmt::Display for Type {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Decimal(precision, scale) => write!(f, "DECIMAL({precision},{scale})"),
            Self::Struct(fields) => {
                let fields: Vec<String> =
                    fields.iter().map(|field| format!("{}: {}", field.name, field.kind)).collect();
                write!(f, "STRUCT<{}>", fields.join(", "))
            }
            Self::Array { element, .. } => write!(f, "ARRAY<{element}>"),
            Self::Map { key, value, .. } => write!(f, "MAP<{key}, {value}>"),
            _ => f.write_str(PRIMITIVES.iter().find(|(kind, ..)| kind == self).map_or("", |(.., name)| name)),
        }
    }
}

fn numbered(field: arrow_types::Field, id: Option<&Value>) -> arrow_types::Field {
    field.with_metadata(id.map(|id| (PARQUET_FIELD_ID_META_KEY.to_string(), id.to_string())).into_iter().collect())
}

/// Gives the elements, keys and values below `path` the field ids that Iceberg reads them by.
fn with_nested_ids(kind: DataType, path: &str, ids: &Value) -> DataType {
    let part = |field: &arrow_types::Field| {
        let path = format!("{path}.{}", field.name());
        let kind = with_nested_ids(field.data_type().clone(), &path, ids);
        numbered(field.clone().with_data_type(kind), ids.get(&path))
    };
    match &kind {
        DataType::List(element) => DataType::List(Arc::new(part(element))),
        DataType::Map(entry, sorted) if let DataType::Struct(pair) = entry.data_type() => {
            let pair = DataType::Struct(pair.iter().map(|field| part(field)).collect());
            DataType::Map(Arc::new(entry.as_ref().clone().with_data_type(pair)), *sorted)
        }
        _ => kind,
    }
}

impl Field {
    pub fn new(name: impl Into<String>, kind: Type) -> Self {
        Self { name: name.into(), kind, nullable: true, metadata: Map::new() }
    }

    pub fn note(&self, key: &str) -> Option<&str> {
        self.metadata.get(key)?.as_str()
    }

    /// The name in data files, statistics and partition values.
    pub fn physical_name(&self, mapped: bool) -> &str {
        self.note(PHYSICAL_NAME).filter(|_| mapped).unwrap_or(&self.name)
    }

    /// Gives this field and those within it the next free column ids, and new physical names.
    pub fn assign_ids(&mut self, last_id: &mut i64) {
        *last_id += 1;
        self.metadata.insert(COLUMN_ID.into(), (*last_id).into());
        self.metadata.insert(PHYSICAL_NAME.into(), format!("col-{}", uuid::Uuid::new_v4()).into());
        let mut parts = vec![&mut self.kind];
        while let Some(part) = parts.pop() {
            match part {
                Type::Struct(fields) => fields.iter_mut().for_each(|field| field.assign_ids(last_id)),
                Type::Array { element, .. } => parts.push(element),
                Type::Map { key, value, .. } => parts.extend([&mut **value, &mut **key]),
                _ => {}
            }
        }
    }

    pub fn to_arrow(&self, naming: Naming) -> arrow_types::Field {
        let mapped = matches!(naming, Naming::Physical { mapped: true });
        let name = self.physical_name(mapped);
        let mut kind = self.kind.to_arrow(naming);
        if let Some(ids) = self.metadata.get(NESTED_IDS).filter(|_| mapped) {
            kind = with_nested_ids(kind, name, ids);
        }
        numbered(arrow_types::Field::new(name, kind, true), self.metadata.get(COLUMN_ID).filter(|_| mapped))
    }

    pub(super) fn from_json(json: &Value) -> Result<Self> {
        let Some(name) = json["name"].as_str() else { fail!(Storage, "a field of the schema has no name") };
        Ok(Self {
            name: name.into(),
            kind: Type::from_json(&json["type"]).map_err(|error| error.within(format!("column `{name}`")))?,
            nullable: json["nullable"].as_bool().unwrap_or(true),
            metadata: json["metadata"].as_object().cloned().unwrap_or_default(),
        })
    }

    pub(super) fn to_json(&self) -> Value {
        json!({"name": self.name, "type": self.kind.to_json(), "nullable": self.nullable, "metadata": self.metadata})
    }
}

impl Schema {
    pub fn parse(text: &str) -> Result<Self> {
        match serde_json::from_str(text).map(|json| Type::from_json(&json)) {
            Ok(Ok(Type::Struct(fields))) => Ok(Self(fields)),
            Ok(Err(error)) => Err(error),
            _ => fail!(Storage, "the table's schema is corrupt"),
        }
    }

    pub fn to_json(&self) -> String {
        Type::Struct(self.0.clone()).to_json().to_string()
    }

    pub fn from_arrow(fields: &arrow_types::Fields) -> Result<Self> {
        let field = |field: &arrow_types::FieldRef| {
            let kind = Type::from_arrow(field.data_type())
                .map_err(|error| error.within(format!("column `{}`", field.name())))?;
            Ok(Field::new(field.name(), kind))
        };
        fields.iter().map(field).collect::<Result<_>>().map(Self)
    }

    /// Every field at any depth, a struct before its own fields.
    pub fn all_fields(&self) -> Vec<&Field> {
        fn collect<'a>(kind: &'a Type, found: &mut Vec<&'a Field>) {
            match kind {
                Type::Struct(fields) => fields.iter().for_each(|field| {
                    found.push(field);
                    collect(&field.kind, found);
                }),
                Type::Array { element, .. } => collect(element, found),
                Type::Map { key, value, .. } => [key, value].into_iter().for_each(|part| collect(part, found)),
                _ => {}
            }
        }
        let mut found = Vec::new();
        for field in &self.0 {
            found.push(field);
            collect(&field.kind, &mut found);
        }
        found
    }
}

impl std::fmt::Display for Schema {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let columns: Vec<String> = self.0.iter().map(|field| format!("{} {}", field.name, field.kind)).collect();
        write!(f, "({})", columns.join(", "))
    }
}
