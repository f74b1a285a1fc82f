BEGIN TRANSACTION;
CREATE TABLE counts (
        day INTEGER NOT NULL,
        path TEXT NOT NULL,
        domain TEXT NOT NULL,
        recipients INTEGER NOT NULL,
        PRIMARY KEY (day, path, domain)
    ) WITHOUT ROWID
    ;
INSERT INTO "counts" VALUES(20000,'direct','example.net',2);
INSERT INTO "counts" VALUES(20000,'fallback','example.com',1);
CREATE TABLE deliveries (
        id INTEGER PRIMARY KEY,
        fingerprint BLOB NOT NULL,
        domain TEXT NOT NULL,
        token TEXT NOT NULL,
        queue_id TEXT NOT NULL,
        holds_route INTEGER NOT NULL,
        wake_at REAL,  -- NULL once it is finished, or its message has left the queue
        saved_at REAL NOT NULL,
        state TEXT NOT NULL,
        head BLOB
    , tag TEXT);
INSERT INTO "deliveries" VALUES(1,X'01','example.net','00112233aabbccdd','4B1C2D',1,220.0,160.0,'{"sender":"","arrived":[0,90],"submission_id":"4B1C2D","labels":"0123456789abcdef","claimed_id":"4B1C2D","trusted":true,"peer":["idmx.example.net",443,"198.51.100.9"],"recipients":{"bob@example.net":["pending",[100,160,130,1,false,101],"k1","4.4.5","no slot","4B1C2D",[220,1]]},"requests":{"k1":["b1","{\"from\":null,\"to\":[\"bob@example.net\"]}",["bob@example.net"],"idmx.example.net"]}}',X'5375626A6563743A20780D0A0D0A','0123456789abcdef');
CREATE TABLE latencies (
        day INTEGER NOT NULL,
        domain TEXT NOT NULL,
        within INTEGER NOT NULL,  -- milliseconds
        recipients INTEGER NOT NULL,
        PRIMARY KEY (day, domain, within)
    ) WITHOUT ROWID;
INSERT INTO "latencies" VALUES(20000,'example.net',50,2);
CREATE TABLE smtp_reasons (
        day INTEGER NOT NULL,
        reason TEXT NOT NULL,
        example TEXT NOT NULL DEFAULT '',  -- the latest domain
        recipients INTEGER NOT NULL,
        PRIMARY KEY (day, reason)
    ) WITHOUT ROWID
    ;
INSERT INTO "smtp_reasons" VALUES(20000,'outbound.never names it','example.com',1);
CREATE INDEX deliveries_by_fingerprint ON deliveries (fingerprint);
CREATE INDEX deliveries_by_wake ON deliveries (wake_at) WHERE wake_at IS NOT NULL;
CREATE INDEX deliveries_holding ON deliveries (domain) WHERE holds_route;
CREATE INDEX deliveries_by_tag ON deliveries (tag) WHERE tag IS NOT NULL;
COMMIT;
PRAGMA user_version=3;
