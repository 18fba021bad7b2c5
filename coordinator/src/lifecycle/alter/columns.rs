//! Adding, dropping, renaming, moving and changing columns, at any depth. In a path, `element`, `key`
//! and `value` lead into arrays and maps.

use super::{Parameters, rules};
use crate::job::Planning;
use crate::lifecycle::revision::{MAPPING, Revision};
use crate::lifecycle::{Edit, NewColumn, Position};
use crate::log::{Definition, properties};
use crate::sql::{parse_column_list, quote};
use crate::write::identity::{self, Identity};
use crate::write::{BOUNDED_TEXT, DEFAULT, GENERATED};
use datafusion::common::Column;
use datafusion::functions_aggregate::expr_fn::{max, min};
use datafusion::logical_expr::Expr;
use dredge_common::schema::{Field, Schema, Type, find};
use dredge_common::settings::suggestion;
use dredge_common::{Error, Kind, Result, fail};
use serde_json::{Value, json};

const STATS_COLUMNS: &str = "delta.dataSkippingStatsColumns";

fn place(fields: &[Field], name: &str) -> Result<usize> {
    find(fields, name).ok_or_else(|| {
        let names: Vec<&str> = fields.iter().map(|field| field.name.as_str()).collect();
        let hint = suggestion(name, names.clone());
        Error::new(Kind::Request, format!("there is no column `{name}`.{hint} The columns are {}.", names.join(", ")))
    })
}

fn part<'a>(kind: &'a mut Type, name: &str) -> Result<&'a mut Type> {
    match (kind, name.to_lowercase().as_str()) {
        (Type::Struct(fields), _) => place(fields, name).map(move |place| &mut fields[place].kind),
        (Type::Array { element: part, .. }, "element")
        | (Type::Map { key: part, .. }, "key")
        | (Type::Map { value: part, .. }, "value") => Ok(part),
        (other, _) => fail!(Request, "`{name}` cannot be a part of a value of type {other}"),
    }
}

fn follow<'a>(kind: &'a mut Type, path: &[String]) -> Result<&'a mut Type> {
    path.iter().try_fold(kind, |kind, name| part(kind, name))
}

/// A schema that is being edited.
struct Draft(Type);

impl Draft {
    fn of(table: &Definition) -> Self {
        Self(Type::Struct(table.shape.schema.0.clone()))
    }

    fn fields(&mut self, parent: &[String]) -> Result<&mut Vec<Field>> {
        match follow(&mut self.0, parent)? {
            Type::Struct(fields) => Ok(fields),
            other => fail!(Request, "`{}` is of type {other}, and only a struct has fields", parent.join(".")),
        }
    }

    /// The struct that holds the field at `path`, and its place there.
    fn locate(&mut self, path: &[String]) -> Result<(&mut Vec<Field>, usize)> {
        let Some((name, parent)) = path.split_last() else { fail!(Request, "a column name is empty") };
        let fields = self.fields(parent)?;
        let place = place(fields, name)?;
        Ok((fields, place))
    }

    /// How much of `path` leads to a field. The rest leads into its arrays and maps.
    fn field_depth(&mut self, path: &[String]) -> Result<usize> {
        follow(&mut self.0, path)?;
        Ok((1..=path.len()).rev().find(|depth| self.fields(&path[..depth - 1]).is_ok()).unwrap_or(1))
    }

    fn schema(self) -> Schema {
        Schema(if let Type::Struct(fields) = self.0 { fields } else { Vec::new() })
    }

    fn finish(self, planning: &Planning, table: &Definition, revision: &mut Revision) -> Result<()> {
        let changed = table.with_schema(planning.root, self.schema())?;
        (revision.metadata, revision.protocol) = (changed.metadata, changed.protocol);
        Ok(())
    }
}

fn insert(fields: &mut Vec<Field>, field: Field, position: Option<&Position>) -> Result<()> {
    let at = match position {
        None => fields.len(),
        Some(Position::First) => 0,
        Some(Position::After(name)) => place(fields, name)? + 1,
    };
    fields.insert(at, field);
    Ok(())
}

/// A field as a commit's parameters describe it.
fn described(parent: &[String], field: &Field) -> Value {
    let name = [parent, std::slice::from_ref(&field.name)].concat().join(".");
    let schema = Schema(vec![Field { name, ..field.clone() }]).to_json();
    serde_json::from_str::<Value>(&schema).map(|mut schema| schema["fields"][0].take()).unwrap_or_default()
}

pub fn add(planning: &Planning, table: &Definition, revision: &mut Revision, new: &[NewColumn]) -> Result<Parameters> {
    let (mut draft, mut logged) = (Draft::of(table), Vec::new());
    for NewColumn { parent, field, position } in new {
        let (name, alone) = (&field.name, Schema(vec![field.clone()]));
        let within = alone.all_fields();
        let has_note = |key: &str| within.iter().any(|field| field.metadata.contains_key(key));
        if within.iter().any(|field| !field.nullable) || has_note(GENERATED) || has_note(identity::START) {
            fail!(Request, "`{name}` cannot be NOT NULL or GENERATED: the rows that are there have no value for it");
        } else if has_note(DEFAULT) {
            fail!(
                Request,
                "the rows that are there would not get the default; add `{name}`, then ALTER COLUMN … SET DEFAULT"
            );
        } else if within.iter().skip(usize::from(parent.is_empty())).any(|field| field.note(BOUNDED_TEXT).is_some()) {
            fail!(
                Unsupported,
                "dredge cannot enforce a CHAR or VARCHAR length within a struct; use STRING in `{name}`"
            );
        }
        let fields = draft.fields(parent)?;
        if find(fields, name).is_some() {
            fail!(Request, "there already is a column `{name}`");
        }
        insert(fields, field.clone(), position.as_ref())?;
        let mut entry = json!({"column": described(parent, field)});
        position.iter().for_each(|position| entry["position"] = position.to_string().into());
        logged.push(entry);
    }
    draft.finish(planning, table, revision)?;
    Ok(vec![("columns", json!(logged).to_string())])
}

fn check_mapped(table: &Definition, change: &str) -> Result<()> {
    if !table.shape.is_mapped() {
        fail!(Request, "to {change} a column, first run ALTER TABLE … SET TBLPROPERTIES ('{MAPPING}' = 'name')");
    }
    Ok(())
}

/// Makes the list of columns with statistics follow the field at `path` to a new name, or lose it.
fn follow_in_stats(revision: &mut Revision, path: &[String], name: Option<&str>) -> Result<()> {
    let Some(listed) = properties::get(&revision.metadata, STATS_COLUMNS) else { return Ok(()) };
    let is_plain = |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    let spelled = |name: &String| if is_plain(name) { name.clone() } else { quote(name) };
    let followed = |mut names: Vec<String>| {
        if names.len() >= path.len() && rules::overlap(&names, path) {
            names[path.len() - 1] = name?.into();
        }
        Some(names.iter().map(spelled).collect::<Vec<_>>().join("."))
    };
    let listed = parse_column_list(listed)?.into_iter().filter_map(followed).collect::<Vec<_>>().join(",");
    revision.metadata.configuration.insert(STATS_COLUMNS.into(), Some(listed));
    Ok(())
}

pub fn drop(
    planning: &Planning,
    table: &Definition,
    revision: &mut Revision,
    paths: &[Vec<String>],
    if_exists: bool,
) -> Result<()> {
    check_mapped(table, "drop")?;
    let mut draft = Draft::of(table);
    for path in paths {
        let (fields, place) = match draft.locate(path) {
            Err(_) if if_exists => continue,
            found => found?,
        };
        let physical = table.shape.resolve(path).map(|(physical, _)| physical).unwrap_or_default();
        let is_layout = (path.len() == 1 && table.metadata.partition_columns.contains(&fields[place].name))
            || (!physical.is_empty() && table.clustering.iter().any(|column| column.starts_with(&physical)));
        if is_layout {
            fail!(Request, "cannot drop `{}`: the table is partitioned or clustered by it", path.join("."));
        } else if fields.len() == 1 {
            fail!(Request, "cannot drop `{}`, which has no other field beside it", path.join("."));
        }
        rules::check_unused(table, path, "drop")?;
        fields.remove(place);
    }
    draft.finish(planning, table, revision)?;
    paths.iter().try_for_each(|path| follow_in_stats(revision, path, None))
}

pub fn rename(table: &Definition, revision: &mut Revision, path: &[String], name: &str) -> Result<Parameters> {
    let mut draft = Draft::of(table);
    let (fields, place) = draft.locate(path)?;
    check_mapped(table, "rename")?;
    rules::check_unused(table, path, "rename")?;
    let old = std::mem::replace(&mut fields[place].name, name.into());
    for column in revision.metadata.partition_columns.iter_mut().filter(|column| path.len() == 1 && **column == old) {
        *column = name.into();
    }
    let schema = draft.schema();
    schema.check_names(true)?;
    revision.metadata.schema_string = schema.to_json_after(&table.metadata.schema_string);
    follow_in_stats(revision, path, Some(name))?;
    let renamed = [&path[..path.len() - 1], &[name.to_string()]].concat();
    Ok(vec![("oldColumnPath", path.join(".")), ("newColumnPath", renamed.join("."))])
}

/// Whether text of one declared type, such as `char(3)`, is valid as another. `None` is STRING.
fn text_fits(old: Option<&str>, new: Option<&str>) -> bool {
    let length = |kind: &str| kind.trim_end_matches(')').split_once('(')?.1.parse::<u32>().ok();
    old == new
        || new.is_none_or(|new| {
            new.starts_with("varchar") && old.and_then(length).is_some_and(|old| Some(old) <= length(new))
        })
}

/// `below` leads from the field into its arrays and maps.
fn change_type(table: &Definition, path: &[String], field: &mut Field, below: &[String], wanted: &Field) -> Result<()> {
    let (before, name) = (field.kind.clone(), path.join("."));
    let is_derived = field.metadata.contains_key(GENERATED) || field.metadata.contains_key(identity::START);
    let (old_text, new_text) = (field.note(BOUNDED_TEXT).map(String::from), wanted.note(BOUNDED_TEXT));
    let (old, new) = (follow(&mut field.kind, below)?, &wanted.kind);
    let is_iceberg = table.supports("icebergCompatV1") || table.supports("icebergCompatV2");
    if old.to_string() == new.to_string() {
        if !text_fits(old_text.as_deref(), new_text) {
            fail!(Request, "cannot change `{name}` to {}, which its values may not fit", new_text.unwrap_or_default());
        }
    } else if is_derived || !(*old == Type::Void || old.widens_to(new, is_iceberg)) {
        fail!(
            Request,
            "cannot change `{name}` from {old} to {new} without rewriting the table; only plain types widen, and the \
             parts of a column are named as in `s.field`, `a.element`, `m.key` and `m.value`"
        );
    } else if *old != Type::Void && !table.is_on("delta.enableTypeWidening") {
        fail!(
            Request,
            "to widen `{name}`, first run ALTER TABLE … SET TBLPROPERTIES ('delta.enableTypeWidening' = 'true')"
        );
    } else {
        rules::check_unused(table, &path[..path.len() - below.len()], "widen")?;
        *old = new.clone();
        field.note_widening(&before);
    }
    if below.is_empty() && !field.kind.is_nested() {
        field.metadata.remove(BOUNDED_TEXT);
        field.metadata.extend(new_text.map(|text| (BOUNDED_TEXT.to_string(), text.into())));
    }
    Ok(())
}

/// Moves an identity column's high-water mark past the values that were inserted by hand.
fn sync_identity(planning: &Planning, field: &mut Field) -> Result<()> {
    let Some(identity) = Identity::of(field) else { fail!(Request, "`{}` is not an identity column", field.name) };
    let column = Expr::Column(Column::new_unqualified(field.name.to_lowercase()));
    let last =
        rules::total(planning, rules::rows(planning)?, if identity.step > 0 { max(column) } else { min(column) })?;
    field
        .metadata
        .extend(last.and_then(|last| identity.covering(last)).map(|mark| (identity::MARK.to_string(), mark.into())));
    Ok(())
}

fn edit(planning: &Planning, table: &Definition, draft: &mut Draft, path: &[String], edit: &Edit) -> Result<()> {
    let (own, below) = path.split_at(draft.field_depth(path)?);
    let ((fields, place), name) = (draft.locate(own)?, path.join("."));
    let field = &mut fields[place];
    match edit {
        Edit::Type(wanted) => change_type(table, path, field, below, wanted)?,
        _ if !below.is_empty() => fail!(Request, "only the type of `{name}` can change"),
        Edit::Comment(text) => _ = field.metadata.insert("comment".into(), text.clone().into()),
        Edit::Nullable(false) if field.nullable => {
            fail!(Request, "a column cannot become NOT NULL; use ADD CONSTRAINT name CHECK ({name} IS NOT NULL)")
        }
        Edit::Nullable(nullable) => field.nullable = *nullable,
        Edit::Default(Some(_))
            if path.len() > 1 || [GENERATED, identity::START].iter().any(|key| field.metadata.contains_key(*key)) =>
        {
            fail!(Request, "`{name}` cannot have a default: it is generated, or lies within another column")
        }
        Edit::Default(Some(text)) => _ = field.metadata.insert(DEFAULT.into(), text.clone().into()),
        Edit::Default(None) => _ = field.metadata.remove(DEFAULT),
        Edit::SyncIdentity => sync_identity(planning, field)?,
        Edit::Position(Position::After(other)) if other.to_lowercase() == field.name.to_lowercase() => {}
        Edit::Position(position) => {
            let field = fields.remove(place);
            insert(fields, field, Some(position))?;
        }
    }
    Ok(())
}

pub fn change(
    planning: &Planning,
    table: &Definition,
    revision: &mut Revision,
    changes: &[(Vec<String>, Vec<Edit>)],
) -> Result<Parameters> {
    let (mut draft, mut logged, mut parameters) = (Draft::of(table), Vec::new(), Vec::new());
    for (path, edits) in changes {
        for one in edits {
            edit(planning, table, &mut draft, path, one)?;
            if let (Edit::Position(position), 1) = (one, changes.len()) {
                parameters.push(("position", position.to_string()));
            }
        }
        let own = &path[..draft.field_depth(path)?];
        let (fields, place) = draft.locate(own)?;
        logged.push(described(&own[..own.len() - 1], &fields[place]));
    }
    draft.finish(planning, table, revision)?;
    parameters.push(match &logged[..] {
        [column] => ("column", column.to_string()),
        columns => ("columns", json!(columns).to_string()),
    });
    Ok(parameters)
}
