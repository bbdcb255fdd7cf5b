@echo off
rem "run serve" and "run test", for Windows.
setlocal
set "python=py -3"
%python% --version >nul 2>nul
if errorlevel 1 set "python=python"
%python% "%~dp0run.py" %*
exit /b %errorlevel%
