//! Which table feeds which. Tables are told apart by their addresses, however the SQL names them.

use super::file::{Pipeline, Table};
use crate::Session;
use crate::log::Log;
use dredge_common::settings::suggestion;
use dredge_common::storage::Location;
use dredge_common::{Result, fail};
use std::collections::{BTreeMap, BTreeSet};

/// A Delta table that one of the pipeline's tables reads.
pub struct Edge {
    pub name: String,
    pub root: Location,
    pub line: usize,
    /// The table of the pipeline that writes it, as its own or as its quarantine.
    pub writer: Option<usize>,
    /// Every use reads its current rows.
    pub is_direct: bool,
}

pub struct Vertex<'a> {
    pub table: &'a Table,
    pub root: Location,
    pub quarantine: Location,
    pub inputs: Vec<Edge>,
}

impl Vertex<'_> {
    pub fn name(&self) -> &str {
        &self.table.name.value
    }

    pub fn upstream(&self) -> impl Iterator<Item = usize> {
        self.inputs.iter().filter_map(|edge| edge.writer)
    }
}

pub struct Graph<'a> {
    pub pipeline: &'a Pipeline,
    /// In the file's order.
    pub vertices: Vec<Vertex<'a>>,
    /// Every table comes after those that it reads.
    pub order: Vec<usize>,
}

/// An order in which each vertex follows its `upstream`, or else a cycle.
pub fn sorted(upstream: &[Vec<usize>]) -> Result<Vec<usize>, Vec<usize>> {
    let (mut order, mut is_placed) = (Vec::new(), vec![false; upstream.len()]);
    let waits_for =
        |vertex: usize, is_placed: &[bool]| upstream[vertex].iter().copied().find(|above| !is_placed[*above]);
    while let Some(first) = is_placed.iter().position(|is_placed| !is_placed) {
        let mut path = vec![first];
        while let Some(above) = waits_for(path[path.len() - 1], &is_placed) {
            if let Some(start) = path.iter().position(|vertex| *vertex == above) {
                return Err(path.split_off(start));
            }
            path.push(above);
        }
        is_placed[path[path.len() - 1]] = true;
        order.extend(path.pop());
    }
    Ok(order)
}

impl<'a> Graph<'a> {
    pub fn new(pipeline: &'a Pipeline, session: &Session) -> Result<Self> {
        let document = &pipeline.document;
        let mut writers: BTreeMap<String, usize> = BTreeMap::new();
        let mut vertices = Vec::new();
        for (index, table) in pipeline.tables.iter().enumerate() {
            let locate = |name| session.locate(&name).map_err(|error| document.placed(table.name.line, error));
            let (root, quarantine) = (locate(table.table_name())?, locate(table.quarantine_table())?);
            for place in std::iter::once(&root).chain(table.quarantines().then_some(&quarantine)) {
                if let Some(other) = writers.insert(place.resolved(), index) {
                    let (own, other) = (&table.name, &pipeline.tables[other].name);
                    let message = format!(
                        "`{}` and `{}` on line {} would both write {place}; rename one",
                        own.value, other.value, other.line
                    );
                    return Err(document.error(own.line, message));
                }
            }
            vertices.push(Vertex { table, root, quarantine, inputs: Vec::new() });
        }
        for vertex in &mut vertices {
            for read in &vertex.table.reads {
                let root = session.locate(&read.name).map_err(|error| document.placed(read.line, error))?;
                match vertex.inputs.iter_mut().find(|edge| edge.root.to_string() == root.to_string()) {
                    Some(edge) => edge.is_direct &= read.is_direct,
                    None => vertex.inputs.push(Edge {
                        name: read.shown(),
                        writer: writers.get(&root.resolved()).copied(),
                        root,
                        line: read.line,
                        is_direct: read.is_direct,
                    }),
                }
            }
        }
        let upstream: Vec<Vec<usize>> = vertices.iter().map(|vertex| vertex.upstream().collect()).collect();
        let order = sorted(&upstream).map_err(|cycle| {
            let names: Vec<&str> = cycle.iter().chain(&cycle[..1]).map(|index| vertices[*index].name()).collect();
            let first = &vertices[cycle[0]];
            let edge = first.inputs.iter().find(|edge| edge.writer == Some(cycle[1 % cycle.len()]));
            let message = format!("the tables form a cycle: {}", names.join(" reads "));
            document.error(edge.map_or(first.table.name.line, |edge| edge.line), message)
        })?;
        Ok(Self { pipeline, vertices, order })
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.vertices.iter().map(Vertex::name)
    }

    pub fn find(&self, name: &str) -> Result<usize> {
        match self.names().position(|own| own.to_lowercase() == name.to_lowercase()) {
            Some(index) => Ok(index),
            None => fail!(
                Request,
                "--select: {} has no table `{name}`.{} Its tables are: {}",
                self.pipeline.document.name,
                suggestion(name, self.names()),
                self.names().collect::<Vec<_>>().join(", ")
            ),
        }
    }

    /// In order: the named tables, those below them, and those above them that do not exist yet.
    pub fn selected(&self, named: &BTreeSet<usize>) -> Result<Vec<usize>> {
        let mut chosen = named.clone();
        for &index in &self.order {
            if named.is_empty() || self.vertices[index].upstream().any(|above| chosen.contains(&above)) {
                chosen.insert(index);
            }
        }
        for &index in self.order.iter().rev() {
            let is_chosen = chosen.contains(&index);
            for above in self.vertices[index].upstream().filter(|_| is_chosen) {
                if !chosen.contains(&above) && !Log::new(&self.vertices[above].root).exists()? {
                    chosen.insert(above);
                }
            }
        }
        Ok(self.order.iter().copied().filter(|index| chosen.contains(index)).collect())
    }

    /// For each table, how many hops lie above it.
    pub fn depths(&self) -> Vec<usize> {
        let mut depths = vec![0; self.vertices.len()];
        for &index in &self.order {
            depths[index] = self.vertices[index].upstream().map(|above| depths[above] + 1).max().unwrap_or(0);
        }
        depths
    }
}
