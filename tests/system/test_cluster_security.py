"""Mutual TLS on the coordinator's port, on the shuffle's, and towards etcd."""

import socket
import ssl
from dataclasses import replace

import pytest

from harness import servers
from harness.binary import finish
from harness.certificates import Authority
from harness.cluster import coordinator, worker
from harness.proxy import DATA_FILE, Proxy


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
