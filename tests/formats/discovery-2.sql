BEGIN TRANSACTION;
CREATE TABLE failures (
        domain TEXT PRIMARY KEY,
        since REAL NOT NULL,
        reason TEXT NOT NULL
    ) WITHOUT ROWID;
INSERT INTO "failures" VALUES('example.net',120.0,'refused');
CREATE TABLE pins (
        domain TEXT PRIMARY KEY,
        advertisement TEXT NOT NULL,
        fetched REAL NOT NULL,
        expires REAL NOT NULL
    ) WITHOUT ROWID;
INSERT INTO "pins" VALUES('example.net','{"endpoints": [{"target": "idmx.example.net", "port": 8443, "hints": ["198.51.100.9"]}], "validated": true}',100.0,200.0);
CREATE TABLE routes (
        domain TEXT PRIMARY KEY,
        reason TEXT NOT NULL,
        basis TEXT NOT NULL,
        valid_until REAL NOT NULL,
        release_at REAL,
        refresh_at REAL NOT NULL,
        used_at REAL NOT NULL) WITHOUT ROWID;
INSERT INTO "routes" VALUES('example.net','why','basis',200.0,NULL,150.0,110.0);
CREATE INDEX routes_by_refresh ON routes (refresh_at);
COMMIT;
PRAGMA user_version=2;
