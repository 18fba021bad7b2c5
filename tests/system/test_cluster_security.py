"""Mutual TLS on the coordinator's port, on the shuffle's, and towards etcd; and --allow-path."""

import socket
import ssl
from dataclasses import replace
from pathlib import Path

import pytest

from harness import servers
from harness.binary import finish
from harness.certificates import Authority
from harness.cluster import coordinator, worker
from harness.proxy import DATA_FILE, Proxy
from harness.table import LocalTable


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture(scope="module")
def member(authority):
    return authority.issue("member")


@pytest.fixture(scope="module")
def stranger(tmp_path_factory, member):
    """It trusts the cluster, but another authority signed it."""
    return replace(Authority(tmp_path_factory.mktemp("other")).issue("stranger"), ca=member.ca)


def is_served(address, ca, certificate=None):
    """Whether a port answers in HTTP/2."""
    context = ssl.create_default_context(cafile=ca)
    context.set_alpn_protocols(["h2"])
    if certificate:
        context.load_cert_chain(certificate.cert, certificate.key)
    with socket.create_connection(("127.0.0.1", int(address.rsplit(":", 1)[1]))) as connection:
        try:
            with context.wrap_socket(connection, server_hostname="127.0.0.1") as secured:
                return secured.recv(1) != b""
        except (ssl.SSLError, ConnectionError):
            return False


def test_rows_pass_between_workers_whose_certificates_hold_one_name(direct, s3, authority):
    direct.sql("CREATE TABLE a AS SELECT id FROM range(1000); CREATE TABLE b AS SELECT id FROM range(500, 1500)")
    secure = direct.using(**authority.issue("pods", "DNS:dredge.test").variables, DREDGE_TLS_NAME="dredge.test")
    url = coordinator(secure).address
    proxies = [Proxy(s3), Proxy(s3)]
    try:
        # Each worker scans one table, so the next stage has to fetch from both.
        holds = [proxy.hold("GET", DATA_FILE) for proxy in proxies]
        for proxy in proxies:
            worker(secure.using(AWS_ENDPOINT_URL=proxy.endpoint), url, slots=1)
        query = "SELECT count(*) AS n FROM (SELECT id FROM a UNION SELECT id FROM b)"
        client = secure.start("sql", query, "--coordinator", url)
        for hold in holds:
            hold.wait(client)
        for hold in holds:
            hold.release()
        assert finish(client).row == {"n": 1500}
    finally:
        for proxy in proxies:
            proxy.close()
    assert "--tls-name" in secure.using(DREDGE_TLS_NAME=None).run("jobs", "list", "--coordinator", url, code=1).stderr


def test_every_port_serves_only_those_with_a_certificate_from_the_authority(dredge, member, stranger):
    secure = dredge.using(**member.variables)
    url = coordinator(secure).address
    for address in [url, worker(secure, url).address]:
        assert [is_served(address, member.ca, certificate) for certificate in [member, stranger, None]] == [True, False, False]
    plain = url.replace("https:", "http:")
    assert secure.sql("SELECT count(*) AS n FROM range(3)", "--coordinator", url).row == {"n": 3}
    assert "--tls-ca" in dredge.using(**stranger.variables).sql("SELECT 1", "--coordinator", url, code=1).stderr
    assert "--tls-cert" in dredge.sql("SELECT 1", "--coordinator", plain, code=1).stderr
    assert "--tls-cert" in dredge.sql("SELECT 1", "--coordinator", url, code=2).stderr
    assert "https://" in secure.sql("SELECT 1", "--coordinator", plain, code=2).stderr


def test_a_standby_sends_clients_on_over_tls_and_etcd_has_an_authority_of_its_own(dredge, member, tmp_path):
    own = Authority(tmp_path).issue("etcd")
    with servers.etcd(tmp_path, own) as etcd:
        secure = dredge.using(**member.variables, DREDGE_ETCD=etcd)
        untrusted = coordinator(secure)
        untrusted.logs("waiting for etcd.*certificate")
        flags = ["--etcd-ca", own.ca, "--etcd-cert", own.cert, "--etcd-key", own.key]
        coordinator(secure, *flags).logs("leading")
        standby = coordinator(secure, *flags).address
        worker(secure, standby)
        assert secure.sql("SELECT count(*) AS n FROM range(3)", "--coordinator", standby).row == {"n": 3}
        # The same server, by an address that is not loopback's.
        assert "--insecure" in dredge.run("coordinator", "--etcd", etcd.replace("https://127.0.0.1", "http://0.0.0.0"), code=2).stderr


def test_files_that_cannot_be_used_are_refused_at_the_start(dredge, member, stranger, tmp_path):
    (tmp_path / "der").write_bytes(ssl.PEM_cert_to_DER_cert(member.cert.read_text()))
    for certificate, cause in [
        (replace(member, ca=None), "all of --tls-cert"),
        (replace(member, key=tmp_path / "absent"), "cannot read"),
        (replace(member, cert=tmp_path / "der"), "no certificate in PEM format"),
        (replace(member, key=member.cert), "no private key in PEM format"),
        (replace(member, key=stranger.key), "the key must be the certificate's"),
    ]:
        assert cause in dredge.using(**certificate.variables).run("coordinator", "--listen", "127.0.0.1:0", code=2).stderr


@pytest.fixture
def outside(dredge, tmp_path):
    """A folder with a table `t` and a CSV file, which must stay as it is."""
    dredge.using(tmp_path).sql("CREATE TABLE t TBLPROPERTIES (delta.enableChangeDataFeed = true) AS SELECT 7 AS n")
    (tmp_path / "landing").mkdir()
    (tmp_path / "landing/a.csv").write_text("n\n7\n")
    before = LocalTable(tmp_path).files()
    yield tmp_path
    assert LocalTable(tmp_path).files() == before


def confined(dredge, *paths):
    url = coordinator(dredge, *(word for path in paths for word in ["--allow-path", path])).address
    worker(dredge, url)
    return dredge.using(DREDGE_COORDINATOR=url)


def test_no_command_reaches_outside_the_allowed_paths(dredge, outside):
    lake, other, landing = Path(dredge.warehouse), outside / "t", outside / "landing"
    dredge.sql(f"CREATE TABLE t AS SELECT 1 AS n; CREATE TABLE shallow SHALLOW CLONE delta.`{other}`")
    dredge.sql("CREATE TABLE parts (n INT, p INT) PARTITIONED BY (p)")
    (lake / "link").symlink_to(other)
    (lake / "parts/p=1").symlink_to(landing)
    (lake / "borrowed").mkdir()
    (lake / "borrowed/_delta_log").symlink_to(other / "_delta_log")
    (lake / "files").mkdir()
    (lake / "files/a.csv").symlink_to(landing / "a.csv")
    pipelines = {
        "reads": f"tables: {{a: {{sql: 'SELECT * FROM delta.`{other}`'}}}}",
        "loads": f"tables: {{a: {{from: {{path: {landing}, format: csv}}}}}}",
        "writes": f"warehouse: {outside}\ntables: {{a: {{sql: SELECT 1 AS n}}}}",
    }
    for name, text in pipelines.items():
        (lake / f"{name}.yaml").write_text(text)
    statements = [
        f"SELECT * FROM csv.`{landing}/*.csv`",
        f"SELECT * FROM csv.`{lake}/files`",
        f"SELECT * FROM delta.`{lake}/../{outside.name}/t`",
        f"SELECT * FROM table_changes('delta.`{other}`', 0)",
        f"SELECT * FROM table_changes_by_path('{other}', 0)",
        "SELECT * FROM link",
        "SELECT n FROM shallow",
        "DESCRIBE HISTORY borrowed",
        "INSERT INTO parts VALUES (1, 1)",
        "DROP TABLE link",
        "CREATE TABLE deep DEEP CLONE shallow",
        f"CREATE TABLE u LOCATION '{outside}/u' AS SELECT 1 AS n",
        f"CREATE TABLE u SHALLOW CLONE delta.`{other}`",
        f"CREATE TABLE delta.`{outside}/u` DEEP CLONE t",
        f"COPY INTO u FROM '{landing}' FILEFORMAT = CSV",
        f"COPY INTO u FROM '{lake}/files' FILEFORMAT = CSV",
        f"CONVERT TO DELTA parquet.`{landing}`",
        f"RESTORE TABLE delta.`{other}` TO VERSION AS OF 0",
        f"VACUUM delta.`{other}`",
        f"GENERATE symlink_format_manifest FOR TABLE delta.`{other}`",
    ]
    client = confined(dredge, lake)
    for command in [
        *(["sql", statement] for statement in statements),
        ["sql", "SHOW TABLES", "--warehouse", outside],
        ["sql", "SELECT * FROM u", "--table", f"u={other}"],
        ["optimize", other],
        ["merge", "t", "--source", landing / "a.csv", "--on", "n"],
        ["maintain", outside],
        ["verify", "t", other],
    ]:
        assert "--allow-path" in client.run(*command, code=2).stderr, command
    for name in pipelines:
        caller = client.using(DREDGE_WAREHOUSE=None)
        assert "--allow-path" in caller.run("backfill", lake / f"{name}.yaml", *["--warehouse", lake] * (name != "writes"), code=2).stderr


def test_a_path_may_be_one_table_or_a_prefix_of_a_bucket(direct, prefix):
    client = confined(direct, f"{direct.warehouse}/t")
    client.sql("""
        CREATE TABLE t AS SELECT id FROM range(5000); INSERT INTO t VALUES (-1); DELETE FROM t WHERE id = 0;
        OPTIMIZE t; RESTORE TABLE t TO VERSION AS OF 1; VACUUM t
    """)
    client.run("maintain", f"{direct.warehouse}/t")
    merge = "MERGE INTO t USING range(5000) s ON t.id = s.id WHEN MATCHED THEN DELETE"
    # A source that is too large to broadcast is set aside, and a dry run does that on the spill disk.
    for flags in [["--dry-run"], []]:
        result = client.sql(merge, "--set", "spark.sql.autoBroadcastJoinThreshold=1", *flags).row
        assert result["num_deleted_rows"] == 5000
    assert client.sql("SELECT id FROM t").rows == [{"id": -1}]
    for table in ["t2", f"delta.`{direct.warehouse}/t/../u`", f"delta.`s3://other/{prefix}/t`"]:
        assert "--allow-path" in client.sql(f"CREATE TABLE {table} AS SELECT 1 AS n", code=2).stderr
