"""Random tables, and random statements for a table's current schema. `$t` stands for the table.

Types are as the Delta log spells them. Every table has the key `k`, with few values, so that statements meet rows."""

from dataclasses import dataclass, field

# The name in SQL, and literals.
PLAIN = {
    "boolean": ("BOOLEAN", ["true", "false"]),
    "byte": ("TINYINT", ["0", "-128", "127", "5"]),
    "short": ("SMALLINT", ["0", "-300", "32767", "5"]),
    "integer": ("INT", ["0", "-1", "7", "2147483647"]),
    "long": ("BIGINT", ["0", "-9223372036854775807", "7", "5000000000"]),
    "float": ("FLOAT", ["0.5", "-1.25", "0.7", "'NaN'", "'Infinity'"]),
    "double": ("DOUBLE", ["0.1", "-1e300", "2.5", "'NaN'", "'-Infinity'"]),
    "decimal(5,2)": ("DECIMAL(5,2)", ["0", "-999.99", "1.5"]),
    "decimal(24,4)": ("DECIMAL(24,4)", ["0", "12345678901234567890.1234", "-1.5"]),
    "string": ("STRING", ["''", "'a'", "'A b/c=%'", "'é€'", f"'{'z' * 40}'"]),
    "binary": ("BINARY", ["''", "'ab'"]),
    "date": ("DATE", ["'1969-12-31'", "'2030-02-28'", "'9999-12-31'"]),
    "timestamp": ("TIMESTAMP", ["'1969-12-31 23:59:59.999999'", "'2030-02-28 12:00:00'", "'2030-03-01 00:00:00.000001'"]),
    "timestamp_ntz": ("TIMESTAMP_NTZ", ["'1969-12-31 23:59:59.5'", "'2030-02-28 12:00:00.000001'"]),
}
INTEGERS = ["byte", "short", "integer", "long"]
WIDER = {"byte": "integer", "short": "long", "integer": "long", "float": "double", "decimal(5,2)": "decimal(24,4)"}
PARTITION_TYPES = ["boolean", "integer", "string", "date", "decimal(5,2)", "timestamp"]
KEYS = 12
FORMULA, IDENTITY_START = "CAST(at AS DATE)", 5
AUTO_MERGE = "spark.databricks.delta.schema.autoMerge.enabled"

# Each with its chance.
PROPERTIES = [
    (0.5, "enableDeletionVectors", ["true"]),
    (0.6, "enableChangeDataFeed", ["true"]),
    (0.5, "columnMapping.mode", ["name", "id"]),
    (0.3, "enableRowTracking", ["true"]),
    (0.3, "enableInCommitTimestamps", ["true"]),
    (0.4, "enableTypeWidening", ["true"]),
    (0.3, "checkpointPolicy", ["v2"]),
    (1.0, "checkpointInterval", ["7", "11"]),
    (0.4, "checkpoint.writeStatsAsStruct", ["true"]),
    (0.2, "dataSkippingNumIndexedCols", ["1", "2"]),
    (0.2, "randomizeFilePrefixes", ["true"]),
    (0.2, "autoOptimize.optimizeWrite", ["true"]),
    (0.05, "appendOnly", ["true"]),
]


@dataclass
class Statement:
    text: str
    settings: dict = field(default_factory=dict)


@dataclass
class Design:
    """A new table. Spark's SQL cannot declare the identity column `id`, or the partition `p` that is generated from `at`."""

    columns: list
    properties: dict
    layout: str
    identity_step: int | None

    @property
    def text(self):
        columns = self.columns + [f"p DATE GENERATED ALWAYS AS ({FORMULA})"] * (self.layout == "generated")
        if self.identity_step:
            columns += [f"id BIGINT GENERATED ALWAYS AS IDENTITY (START WITH {IDENTITY_START} INCREMENT BY {self.identity_step})"]
        clause = {"": "", "cluster": "CLUSTER BY (k)"}.get(self.layout, "PARTITIONED BY (p)")
        listed = ", ".join(f"'delta.{name}' = '{value}'" for name, value in self.properties.items())
        return f"CREATE TABLE $t ({', '.join(columns)}) USING delta {clause} TBLPROPERTIES ({listed})"


def column(name, kind):
    return {"name": name, "type": kind, "metadata": {}}


def struct(fields):
    return {"type": "struct", "fields": fields}


def spelled(kind):
    match kind:
        case {"fields": fields}:
            return f"STRUCT<{', '.join(each['name'] + ': ' + spelled(each['type']) for each in fields)}>"
        case {"elementType": element}:
            return f"ARRAY<{spelled(element)}>"
        case {"valueType": value}:
            return f"MAP<STRING, {spelled(value)}>"
    return PLAIN[kind][0]


def is_computed(column):
    return bool({"delta.generationExpression", "delta.identity.start"} & column["metadata"].keys())


class Author:
    def __init__(self, random):
        self.random, self.names = random, 0
        self.fields, self.metadata, self.is_clustered = [], {}, False

    def chance(self, chance):
        return self.random.random() < chance

    def name(self):
        self.names += 1
        return f"{self.random.choice('cC')}{self.names}"

    def kind(self, depth=0):
        match self.random.randrange(6 + 4 * depth) if depth < 2 else None:
            case 0 | 1:
                return struct([column(self.name(), self.kind(depth + 1)) for _ in range(self.random.randint(1, 2))])
            case 2:
                return self.collection(self.kind(depth + 1))
        return self.random.choice(list(PLAIN))

    def collection(self, inner):
        return {"type": "array", "elementType": inner} if self.chance(0.6) else {"type": "map", "valueType": inner}

    def design(self):
        columns = ["k INT NOT NULL" if self.chance(0.3) else "k INT"]
        columns += [f"{self.name()} {spelled(self.kind())}" for _ in range(self.random.randint(2, 4))]
        properties = {name: self.random.choice(values) for chance, name, values in PROPERTIES if self.chance(chance)}
        layout = self.random.choice(["", "", "p", "p", "generated", "cluster"])
        identity_step = self.random.choice([1, -3]) if self.chance(0.2) else None
        if layout == "p":
            columns.insert(self.random.randrange(len(columns)), f"p {spelled(self.random.choice(PARTITION_TYPES))}")
        elif layout == "cluster":
            properties.pop("dataSkippingNumIndexedCols", None)
        if layout == "generated":
            columns.append("at TIMESTAMP")
        elif not identity_step and self.chance(0.3):
            columns.append("d STRING DEFAULT 'none'")
            properties["feature.allowColumnDefaults"] = "supported"
        elif self.chance(0.2) and not any(each.lower().startswith("p decimal") for each in columns):
            properties = {name: value for name, value in properties.items() if name not in ("enableDeletionVectors", "enableTypeWidening")}
            properties = {"columnMapping.mode": "name"} | properties | {"enableIcebergCompatV2": "true"}
        return Design(columns, properties, layout, identity_step)

    def value(self, kind, may_be_null=True):
        if may_be_null and self.chance(0.15):
            return f"CAST(NULL AS {spelled(kind)})"
        match kind:
            case {"fields": fields}:
                return f"named_struct({', '.join(repr(each['name']) + ', ' + self.value(each['type']) for each in fields)})"
            case {"elementType": element}:
                elements = ", ".join(self.value(element) for _ in range(self.random.randint(1, 2)))
                return f"CAST(array({elements}) AS {spelled(kind)})"
            case {"valueType": value}:
                return f"map('{self.random.choice('xy')}', {self.value(value)})"
        return f"CAST({self.random.choice(PLAIN[kind][1])} AS {spelled(kind)})"

    def rows(self, fields, keys):
        def cell(each, key):
            return f"CAST({key} AS {spelled(each['type'])})" if each["name"] == "k" else self.value(each["type"])

        rows = ", ".join(f"({', '.join(cell(each, key) for each in fields)})" for key in keys)
        return f"SELECT * FROM VALUES {rows} AS v({', '.join(each['name'] for each in fields)})"

    def keys(self):
        """Now and then with a null or a repeat."""
        keys = self.random.sample(range(KEYS), self.random.randint(2, 7))
        return keys + (["NULL"] if self.chance(0.1) else []) + (keys[:1] if self.chance(0.1) else [])

    def grown(self, kind, by_name, is_column=True):
        """The type of a source column: wider, or with more fields, or by name also with fewer or in another order.

        By position, Spark looks into a collection only if it is a column, and into an array only for its structs."""
        match kind:
            case {"fields": fields}:
                fields = [column(each["name"], self.grown(each["type"], by_name, False)) for each in fields]
                if by_name:
                    fields = self.random.sample(fields, self.random.randint(1, len(fields)))
                return struct(fields + [column(self.name(), self.kind(2))] * self.chance(0.4))
            case {"elementType": element} if by_name or (is_column and "fields" in element):
                return kind | {"elementType": self.grown(element, by_name, False)}
            case {"valueType": value} if by_name or is_column:
                return kind | {"valueType": self.grown(value, by_name, False)}
            case str() if self.chance(0.15):
                return WIDER.get(kind, kind)
        return kind

    def evolved(self, fields, by_name):
        fields = [each if each["name"] in ("k", "p") else column(each["name"], self.grown(each["type"], by_name)) for each in fields]
        return fields + [column(self.name(), self.kind(1))] * (len(self.fields) < 9 and self.chance(0.6))

    def given(self):
        return [each for each in self.fields if not is_computed(each)]

    def paths(self):
        """The columns that a statement may set, and the fields of those that are structs."""
        for each in self.given():
            yield each["name"], each["type"]
            for inner in each["type"].get("fields", []) if isinstance(each["type"], dict) else []:
                yield f"{each['name']}.{inner['name']}", inner["type"]

    def condition(self, prefix="", depth=0):
        if depth == 0 and self.chance(0.3):
            return f"({self.condition(prefix, 1)} {self.random.choice(['AND', 'OR'])} {self.condition(prefix, 1)})"
        name, kind = self.random.choice(list(self.paths()))
        if self.chance(0.5) or name == "k":
            key = self.random.randrange(KEYS)
            return prefix + self.random.choice([f"k = {key}", f"k < {key // 2}", f"k IN ({key}, {key + 1})", f"k % 3 = {key % 3}"])
        if isinstance(kind, dict) or self.chance(0.2):
            return f"{prefix}{name} IS {self.random.choice(['', 'NOT '])}NULL"
        return f"{prefix}{name} {self.random.choice(['=', '=', '<', '>=', '<>', '<=>'])} {self.value(kind, False)}"

    def assignments(self, prefix=""):
        chosen = {name.split(".")[0]: (name, kind) for name, kind in self.random.choices(list(self.paths()), k=2)}

        def new(name, kind):
            if name == "k" or (kind in INTEGERS and self.chance(0.5)):
                return f"{prefix}{name} + 1"
            return "DEFAULT" if name == "d" and self.chance(0.5) else self.value(kind)

        return ", ".join(f"{name} = {new(name, kind)}" for name, kind in chosen.values())

    def insert(self):
        fields = self.given()
        if self.chance(0.3):
            fields = [each for each in fields if each["name"] in ("k", "at") or self.chance(0.6)]
        names = f"({', '.join(each['name'] for each in fields)})" if self.chance(0.8) else "BY NAME"
        return Statement(f"INSERT INTO $t {names} {self.rows(fields, self.keys())}")

    def evolving_insert(self):
        if self.given() != self.fields:
            return self.insert()
        rows = self.rows(self.evolved(self.fields, by_name=False), self.keys())
        if self.chance(0.5):
            return Statement(f"INSERT WITH SCHEMA EVOLUTION INTO $t {rows}")
        return Statement(f"INSERT INTO $t {rows}", {AUTO_MERGE: "true"})

    def overwrite(self):
        fields, names = self.given(), ", ".join(each["name"] for each in self.given())
        if fields == self.fields and self.chance(0.6):
            return Statement(f"INSERT INTO $t REPLACE WHERE k < 6 {self.rows(fields, self.random.sample(range(7), 3))}")
        mode = {"spark.sql.sources.partitionOverwriteMode": "dynamic"} if self.metadata["partitionColumns"] and self.chance(0.7) else {}
        return Statement(f"INSERT OVERWRITE $t ({names}) {self.rows(fields, self.keys())}", mode)

    def update(self):
        return Statement(f"UPDATE $t SET {self.assignments()} WHERE {self.condition()}")

    def delete(self):
        return Statement(f"DELETE FROM $t WHERE {self.condition()}")

    def merge(self):
        fields, evolves = self.given(), self.chance(0.4)
        if evolves:
            fields = self.evolved([each for each in fields if each["name"] in ("k", "at") or self.chance(0.7)], by_name=True)
        names = [each["name"] for each in self.random.sample(fields, len(fields))]
        has_star = evolves or fields == self.fields
        copy = "*" if has_star and self.chance(0.6) else ", ".join(f"{name} = s.{name}" for name in names[:2])
        insert = "*" if has_star and self.chance(0.6) else f"({', '.join(names)}) VALUES ({', '.join('s.' + name for name in names)})"
        clauses = [
            (0.3, f"WHEN MATCHED AND {self.condition('t.')} THEN DELETE"),
            (0.2, f"WHEN MATCHED AND s.k % 2 = 0 THEN UPDATE SET {self.assignments('t.')}"),
            (0.7, f"WHEN MATCHED THEN UPDATE SET {copy}"),
            (0.7, f"WHEN NOT MATCHED {self.random.choice(['', 'AND s.k > 2'])} THEN INSERT {insert}"),
            (0.15, f"WHEN NOT MATCHED BY SOURCE AND {self.condition('t.')} THEN DELETE"),
            (0.15, f"WHEN NOT MATCHED BY SOURCE THEN UPDATE SET {self.assignments('t.')}"),
        ]
        chosen = [clause for chance, clause in clauses if self.chance(chance)] or ["WHEN MATCHED THEN DELETE"]
        on = self.random.choice(["t.k = s.k", "t.k = s.k", "t.k <=> s.k", f"t.k = s.k AND {self.condition('t.')}"])
        head = "MERGE WITH SCHEMA EVOLUTION" if evolves else "MERGE"
        return Statement(f"{head} INTO $t t USING ({self.rows(fields, self.keys())}) s ON {on} {' '.join(chosen)}")

    def optimize(self):
        order = "FULL" if self.is_clustered else "ZORDER BY (k)" if self.has_key_statistics() else ""
        return Statement(self.random.choice(["OPTIMIZE $t", f"OPTIMIZE $t {order}", "REORG TABLE $t APPLY (PURGE)"]))

    def has_key_statistics(self):
        return "delta.dataSkippingNumIndexedCols" not in self.metadata["configuration"]

    def alter(self):
        chosen = self.random.choice([each for each in self.fields if each["name"][0] in "cC"] or [column("absent", "byte")])
        name, wider = chosen["name"], WIDER.get(str(chosen["type"]))
        changes = [
            f"ADD COLUMNS ({self.name()} {spelled(self.kind(1))})",
            f"RENAME COLUMN {name} TO {self.name()}",
            f"DROP COLUMN {name}",
            f"ADD CONSTRAINT {self.name()} CHECK (k IS NULL OR k <> {self.random.randrange(KEYS)})",
            *[f"ALTER COLUMN {name} TYPE {spelled(wider or 'long')}"] * bool(wider),
        ]
        if "delta.enableIcebergCompatV2" not in self.metadata["configuration"]:
            changes.append(f"SET TBLPROPERTIES ('delta.{self.random.choice(['enableDeletionVectors', 'enableTypeWidening'])}' = 'true')")
        return Statement(f"ALTER TABLE $t {self.random.choice(changes)}")

    def statement(self, metadata, fields, is_clustered, is_first):
        self.metadata, self.fields, self.is_clustered = metadata, fields, is_clustered
        kinds = {self.insert: 3, self.evolving_insert: 1.5, self.overwrite: 1.5, self.update: 3, self.delete: 2, self.merge: 5}
        kinds |= {self.optimize: 1.5, self.alter: 1.5}
        return self.insert() if is_first else self.random.choices(list(kinds), list(kinds.values()))[0]()
