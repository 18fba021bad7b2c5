//! `stats_parsed` and `partitionValues_parsed`: a checkpoint's statistics and partition values in their own types.

use super::{Definition, properties};
use arrow::array::{ArrayRef, AsArray, RecordBatch, StructArray};
use arrow::buffer::NullBuffer;
use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};
use dredge_common::schema::{self, Naming, Role, Type};
use dredge_common::{Error, Result, partition};
use dredge_proto::{Action, Add, ColumnPath, NullableMap};
use std::sync::Arc;

pub struct TypedStats<'a> {
    table: &'a Definition,
    stats: SchemaRef,
    keeps_json: bool,
}

/// The fields that lead to the `wanted` columns, with the types that `leaf` gives those.
fn section(
    fields: &[schema::Field],
    above: &[String],
    (wanted, is_mapped): (&[ColumnPath], bool),
    leaf: &dyn Fn(&Type) -> Option<DataType>,
) -> Option<DataType> {
    let member = |field: &schema::Field| {
        let name = field.physical_name(is_mapped);
        let path = [above, &[name.to_string()]].concat();
        let kind = match &field.kind {
            Type::Struct(inner) => section(inner, &path, (wanted, is_mapped), leaf)?,
            kind => leaf(kind).filter(|_| wanted.contains(&path))?,
        };
        Some(Field::new(name, kind, true))
    };
    Some(fields.iter().filter_map(member).collect::<Fields>()).filter(|fields| !fields.is_empty()).map(DataType::Struct)
}

/// A type as checkpoints hold it.
fn plain(kind: &Type) -> DataType {
    if *kind == Type::String { DataType::Utf8 } else { kind.to_arrow(Naming::Physical { mapped: false }) }
}

impl<'a> TypedStats<'a> {
    /// `None` unless the table asks for them, or for no statistics as JSON.
    pub fn of(table: &'a Definition) -> Result<Option<Self>> {
        let flag = |name| properties::get(&table.metadata, name).map(|value| value.eq_ignore_ascii_case("true"));
        let keeps_json = flag("delta.checkpoint.writeStatsAsJson").unwrap_or(true);
        // With both turned off they are still written: deletion vectors and row ids need the row counts.
        if !flag("delta.checkpoint.writeStatsAsStruct").unwrap_or(false) && keeps_json {
            return Ok(None);
        }
        let (shape, wanted) = (&table.shape, table.stats_columns()?);
        let data = shape.columns.iter().filter(|column| column.role == Role::Data);
        let data: Vec<schema::Field> = data.map(|column| column.field.clone()).collect();
        let part = |leaf: &dyn Fn(&Type) -> Option<DataType>| section(&data, &[], (&wanted, shape.is_mapped()), leaf);
        let bounds = part(&|kind| {
            (!kind.is_nested() && !matches!(kind, Type::Boolean | Type::Binary | Type::Void)).then(|| plain(kind))
        });
        let parts = [
            ("numRecords", Some(DataType::Int64)),
            ("minValues", bounds.clone()),
            ("maxValues", bounds),
            ("nullCount", part(&|_| Some(DataType::Int64))),
            ("tightBounds", table.supports("deletionVectors").then_some(DataType::Boolean)),
        ];
        let fields: Fields = parts.into_iter().filter_map(|(name, kind)| Some(Field::new(name, kind?, true))).collect();
        Ok(Some(Self { table, stats: Arc::new(Schema::new(fields)), keeps_json }))
    }

    fn decoded(&self, texts: &[&str]) -> Result<RecordBatch> {
        let mut decoder =
            arrow::json::ReaderBuilder::new(self.stats.clone()).with_batch_size(texts.len() + 1).build_decoder()?;
        for text in texts {
            decoder.decode(text.as_bytes())?;
        }
        let batch = decoder.flush()?.unwrap_or_else(|| RecordBatch::new_empty(self.stats.clone()));
        Some(batch)
            .filter(|batch| batch.num_rows() == texts.len())
            .ok_or_else(|| Error::internal("statistics are not JSON"))
    }

    /// Statistics that do not fit the schema are cut down to their row count.
    fn stats(&self, adds: &[Option<&Add>]) -> Result<ArrayRef> {
        let texts: Vec<Option<&str>> = adds.iter().map(|add| add.and_then(|add| add.stats.as_deref())).collect();
        let batch = self.decoded(&texts.iter().map(|text| text.unwrap_or("{}")).collect::<Vec<_>>()).or_else(|_| {
            let each = texts.iter().zip(adds).map(|(text, add)| {
                let counted = || serde_json::json!({"numRecords": add.and_then(Add::stored_rows)}).to_string();
                self.decoded(&[text.unwrap_or("{}")]).or_else(|_| self.decoded(&[&counted()]))
            });
            Ok::<_, Error>(arrow::compute::concat_batches(&self.stats, &each.collect::<Result<Vec<_>>>()?)?)
        })?;
        let nulls: NullBuffer = texts.iter().map(Option::is_some).collect();
        Ok(Arc::new(StructArray::try_new(self.stats.fields().clone(), batch.columns().to_vec(), Some(nulls))?))
    }

    fn partition_values(&self, adds: &[Option<&Add>]) -> Result<ArrayRef> {
        let (shape, none) = (&self.table.shape, NullableMap::default());
        let member = |&position: &usize| {
            let column = &shape.columns[position];
            let values =
                partition::array(adds.iter().map(|add| add.map_or(&none, |add| &add.partition_values)), column)?;
            let field = Field::new(column.physical.name(), plain(&column.field.kind), true);
            let values = arrow::compute::cast(&values, field.data_type())?;
            Ok((Arc::new(field), values))
        };
        Ok(Arc::new(StructArray::from(shape.partitioning.iter().map(member).collect::<Result<Vec<_>>>()?)))
    }

    /// The checkpoint's `rows`, which hold `actions`, with the typed fields in their `add` column.
    pub fn added_to(&self, rows: &RecordBatch, actions: &[Action]) -> Result<RecordBatch> {
        let adds: Vec<Option<&Add>> = actions.iter().map(|action| action.add.as_deref()).collect();
        let mut typed = vec![("stats_parsed", self.stats(&adds)?)];
        if !self.table.shape.partitioning.is_empty() {
            typed.push(("partitionValues_parsed", self.partition_values(&adds)?));
        }
        let (schema, mut columns, _) = rows.clone().into_parts();
        let position = schema.index_of("add")?;
        let (fields, members, nulls) = columns[position].as_struct().clone().into_parts();
        let own = fields.iter().cloned().zip(members).filter(|(field, _)| self.keeps_json || field.name() != "stats");
        let typed =
            typed.into_iter().map(|(name, array)| (Arc::new(Field::new(name, array.data_type().clone(), true)), array));
        let (fields, members): (Vec<_>, Vec<_>) = own.chain(typed).unzip();
        columns[position] = Arc::new(StructArray::try_new(fields.into(), members, nulls)?);
        let named = schema.fields().iter().zip(columns).map(|(field, column)| (field.name(), column, true));
        Ok(RecordBatch::try_from_iter_with_nullable(named)?)
    }
}
